"""The text, the code and the conformance files say the same."""

import ast
import json
import re

import pytest

from ckptfmt import DType
from ckptfmt._model import limits
from ckptfmt._model.blob import CHUNK
from ckptfmt._model.roles import Role
from ckptfmt._native import container, schema
from ckptfmt._native.packing import stand_in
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
    steps = section("Reading a file").strip().partition("\n\n")[0]
    assert set(re.findall(r"`([a-z-]+)`", steps)) - {"requires", "tensors"} == set(RULES)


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
        "bytes of the header": limits.HEADER_BYTES,
        "dimensions of a tensor": limits.RANK,
        "elements of a tensor": limits.ELEMENTS,
        "counts": limits.COUNTER,
        "magnitude of a bare integer node": schema.SAFE_INTEGER + 1,
        "levels of a tree": limits.NESTING,
        "bytes of a chunk": CHUNK,
    }


def members(definition):
    own = DEFINITIONS[definition]
    return {name + "?" * (name not in own["required"]) for name in own["properties"]} - {"type"}


@pytest.mark.parametrize(
    ("title", "definition"),
    [
        ("The manifest", "Manifest"),
        ("Stored tensors", "TensorEntry"),
        ("Weights", "WeightEntry"),
        ("Optimizers", "OptimizerEntry"),
        ("Records", "RecordNode"),
    ],
)
def test_members(title, definition):
    assert {name for names, _ in table(title) for name in names.split(", ")} == members(definition)


def test_node_types():
    in_schema = {
        own["properties"]["type"]["enum"][0]: members(name)
        for name, own in DEFINITIONS.items()
        if re.fullmatch(".+Node", name)
    }
    in_text = {kind: set(names.split(", ")) for kind, names, _ in table("Trees")}
    assert in_text == in_schema | {"record": {"see 6.1"}}


def test_the_example_runs_and_shows_its_own_manifest(monkeypatch):
    monkeypatch.chdir(SPEC)
    blocks = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", TEXT)
    assert [language for language, _ in blocks] == ["json", "python", "python"]
    names = {}
    exec(blocks[1][1] + blocks[2][1], names)
    assert names["text"].decode() == blocks[0][1].replace("\n", "")


def test_generated_files_are_current():
    generated = generate.files()
    paths = [SPEC / "manifest.schema.json", *SPEC.glob("conformance/**/*.*")]
    committed = {
        path.relative_to(SPEC).as_posix(): path.read_bytes()
        for path in paths
        if path.name != "README.md"
    }
    differing = {name for name, _ in generated.items() ^ committed.items()}
    assert not differing, "run `make spec`"
