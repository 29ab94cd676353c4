"""The text, the code and the conformance files say the same."""

import ast
import dataclasses
import json
import re

import numpy as np
import pytest
from xxhash import xxh3_64_hexdigest as digest

from ckptfmt import Checkpoint, DType, Optimizer, Origin, Tensor
from ckptfmt._frameworks.registry import framework_named
from ckptfmt._model import limits
from ckptfmt._model.blob import CHUNK
from ckptfmt._model.file_names import file_names
from ckptfmt._model.roles import Role
from ckptfmt._model.variant import Variant
from ckptfmt._native import container, schema, shards
from ckptfmt._native.packing import stand_in
from ckptfmt._storage.checksums import tensor_digest
from spec import generate, minimal_reader

SPEC = generate.FOLDER
TEXT = (SPEC / "README.md").read_text(encoding="utf-8")
DEFINITIONS = json.loads((SPEC / "manifest.schema.json").read_text())["$defs"]
RULE = re.compile(r"^- \*\*`([a-z-]+)`\*\* (.*(?:\n  .*)*)", re.MULTILINE)
RULES = [name for name, _ in RULE.findall(TEXT)]


def section(title):
    return re.search(rf"(?ms)^#+ [\d.]+ {title}\n(.*?)(?=^#+ \d|\Z)", TEXT)[1]


def table(title):
    """The rows of a section's first table."""
    lines = re.search(r"(?m)(^\|.*\n)+", section(title))[0].splitlines()[2:]
    return [[cell.strip().replace("`", "") for cell in line.split("|")[1:-1]] for line in lines]


def rules_in(path):
    for call in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(call, ast.Call):
            given = [keyword.value for keyword in call.keywords if keyword.arg == "rule"]
            if ast.unparse(call.func) == "strict_json.decode":
                given += call.args[3:]
            yield from (node.value for node in given if isinstance(node, ast.Constant))


def test_text_code_and_invalid_files_have_the_same_rules():
    sources = [
        path for top in ("ckptfmt", "converters") for path in SPEC.parent.glob(f"{top}/**/*.py")
    ]
    in_code = {rule for path in sources for rule in rules_in(path)}
    in_files = set(json.loads((SPEC / "conformance/index.json").read_text())["invalid"].values())
    assert sorted(RULES) == sorted(in_code) == sorted(in_files)


def test_each_must_is_a_rule():
    assert {body.count("MUST") for _, body in RULE.findall(TEXT)} == {1}
    assert "MUST" not in RULE.sub("", TEXT).replace("*MUST*", "")


def test_the_reading_procedure_checks_every_rule():
    steps = "".join(
        section(f"Reading a {what}").strip().partition("\n\n")[0] for what in ("file", "folder")
    )
    assert set(re.findall(r"`([a-z-]+)`", steps)) - {"requires", "tensors"} == set(RULES)


def test_the_variant_facts_are_read_under_these_keys_and_in_these_types():
    samples = {"string": "text", "boolean": True, "dict": {"sum": 1}, "list": ["step"]}
    rows = table("Variant facts")
    assert [key for key, _, _ in rows] == [field.name for field in dataclasses.fields(Variant)]
    absent = Variant.of(Optimizer())
    for key, stated_type, _ in rows:
        for sample_type, sample in samples.items():
            facts = Variant.of(Optimizer(variant={key: sample}))
            is_read = getattr(facts, key) != getattr(absent, key)
            assert is_read == (sample_type == stated_type), (key, sample)


def test_the_frameworks_that_it_names_are_known():
    [row] = re.findall(r"(?m)^\| `framework` \|(.*)", section("Variant facts"))
    names = re.findall(r"`(\w+)`", row)
    assert [framework_named(name).name for name in names] == names != []


def test_file_names_are_read_under_the_key_that_it_gives():
    key = re.search(r"the key `(\w+)`", section("File names"))[1]
    origin = Origin("any", {key: {"w": "kernel", "b": 1}})
    assert file_names(Checkpoint(origin=origin)) == {"w": "kernel"}


def test_dtype_table():
    def row(dtype):
        stored, shape = stand_in(dtype, (8, 8))
        held = stored.value if shape == (8, 8) else "bytes"
        return [dtype.value, str(dtype.bits), container.CODES.get(dtype, ""), held]

    assert [cells[:4] for cells in table("Tensors")] == [row(dtype) for dtype in DType]
    assert {d.value: (d.bits, container.CODES.get(d)) for d in DType} == minimal_reader.DTYPES


def test_roles():
    assert [role for role, _ in table("Roles")] == list(Role)


def test_limits():
    def number(text):
        base, _, power = text.split()[-1].replace(",", "").partition("^")
        return int(base) ** int(power or 1)

    assert {what: number(limit) for what, limit in table("Limits")} == {
        "bytes of the header of a file or a shard": limits.HEADER_BYTES,
        "bytes of a folder's manifest": limits.MANIFEST_BYTES,
        "characters of a shard's label": max(
            n for n in range(100) if shards.NAME.fullmatch(f"shard-{'1' * n}-{'0' * 16}.ckptfmt")
        ),
        "dimensions of a tensor": limits.RANK,
        "elements of a tensor": limits.ELEMENTS,
        "counts": limits.COUNTER,
        "magnitude of a bare integer node": schema.SAFE_INTEGER + 1,
        "levels of a tree": limits.NESTING,
        "bytes of a chunk": CHUNK,
    }


def members(definition):
    schema_object = DEFINITIONS[definition]
    required = schema_object["required"]
    names = schema_object["properties"].keys() - {"type"}
    return {name if name in required else f"{name}?" for name in names}


@pytest.mark.parametrize(
    ("title", "definition"),
    [
        ("The manifest", "Manifest"),
        ("Stored tensors", "TensorEntry"),
        ("Weights", "WeightEntry"),
        ("Optimizers", "OptimizerEntry"),
        ("Records", "RecordNode"),
        ("Shards", "ShardEntry"),
        ("Grids", "GridEntry"),
    ],
)
def test_members(title, definition):
    assert {name for names, _ in table(title) for name in names.split(", ")} == members(definition)


def test_node_types():
    in_schema = {
        schema_object["properties"]["type"]["enum"][0]: members(name)
        for name, schema_object in DEFINITIONS.items()
        if re.fullmatch(".+Node", name)
    }
    in_text = {kind: set(names.split(", ")) for kind, names, _ in table("Trees")}
    assert in_text == in_schema | {"record": {"see 6.1"}}


def test_the_example_runs_and_shows_its_own_manifest(monkeypatch):
    monkeypatch.chdir(SPEC)
    blocks = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", TEXT)
    assert [language for language, _ in blocks] == ["json", "python", "python", "json", "json"]
    names = {}
    exec(blocks[1][1] + blocks[2][1], names)
    assert names["text"].decode() == blocks[0][1].replace("\n", "")


def test_the_folder_example_shows_its_own_manifest_and_header():
    manifest, header = re.findall(r"(?ms)^```json\n(.*?)^```", section("Reading a folder"))
    files = sorted((SPEC / "conformance/valid/folder-example").iterdir())
    assert files[0].read_text() == manifest.replace("\n", "")
    assert files[1].read_bytes()[8:-8].decode().rstrip() == header.replace("\n", "")


def test_the_tensor_digest_is_as_described():
    text, stated = re.findall(r"`([^`]*)`", section("Per-rank state"))[-2:]
    assert digest(text.encode()) == stated == tensor_digest(Tensor(np.array([[1, 2]], "f4")))

    data = bytes(CHUNK) + b"\1"
    text = f"uint8[{len(data)}]{digest(data[:CHUNK])}{digest(data[CHUNK:])}"
    assert tensor_digest(Tensor(np.frombuffer(data, "u1"))) == digest(text.encode())
    assert tensor_digest(Tensor(np.array(True))) == digest(f"bool[]{digest(data[-1:])}".encode())


def test_generated_files_are_current():
    generated = generate.files()
    paths = [SPEC / "manifest.schema.json", *SPEC.glob("conformance/**/*.*")]
    committed = {
        path.relative_to(SPEC).as_posix(): path.read_bytes()
        for path in paths
        if path.is_file() and path.name != "README.md"
    }
    differing = {name for name, _ in generated.items() ^ committed.items()}
    assert not differing, "run `make spec`"
