"""The conformance files, before the library, the minimal reader and two outside judges."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import safetensors
import xxhash

import ckptfmt
from ckptfmt import Checkpoint, DType, Global, Group, Optimizer, Origin, Record, Tensor
from ckptfmt._live.per_rank import for_rank
from ckptfmt._model.blob import CHUNK
from ckptfmt._model.plain import from_record
from ckptfmt._model.tree import fill_record
from spec import generate, xxh3
from spec import minimal_reader as minimal
from spec.cases.notation import describe

FILES = generate.FOLDER / "conformance"
INDEX = json.loads((FILES / "index.json").read_text())
VALID, INVALID = INDEX["valid"], INDEX["invalid"]
SCHEMA = json.loads((generate.FOLDER / "manifest.schema.json").read_text())


def text(content):
    """As values, True would equal 1, and the order of slots would not count."""
    return json.dumps(content, indent=1)


def read_all(path, **options):
    with ckptfmt.load(path, **options) as checkpoint:
        return describe(checkpoint)


def read_minimally(path):
    """What the minimal reader found, put into the library's model."""
    tensors, records = {}, {}

    def convert(value, _key=None):
        cls = type(value)
        if cls in (list, tuple):
            return cls([convert(item) for item in value])
        if cls is dict:
            return {convert(key): convert(item) for key, item in value.items()}
        if cls is minimal.Global:
            return Global(value.module, value.name)
        if cls is minimal.Record:
            if value not in records:
                records[value] = Record(Global("", ""))
                fill_record(records[value], value, convert)
            return from_record(records[value]) if value.id is None else records[value]
        if not isinstance(value, minimal.Tensor):
            return value
        is_named = value.dtype in minimal.DTYPES
        array = value.values.view(DType(value.dtype).numpy()) if is_named else value.values
        if cls is minimal.Array:
            return array[()] if value.scalar else array
        return tensors.setdefault(id(value.values), Tensor(array))._tagged(value.tags)

    parts = convert(minimal.read(path))
    for name, optimizer in parts["optimizers"].items():
        optimizer["groups"] = [Group(*group) for group in optimizer["groups"]]
        parts["optimizers"][name] = Optimizer(**optimizer)
    parts["origin"] = parts["origin"] and Origin(*parts["origin"])
    return describe(Checkpoint(**parts))


@pytest.fixture
def schema_errors():
    """The number of a file's offences against the JSON Schema."""

    def count(path):
        if path.is_dir():
            manifest = json.loads((path / "ckptfmt.json").read_bytes())
        else:
            with safetensors.safe_open(path, "numpy") as file:
                manifest = json.loads(file.metadata()["ckptfmt.manifest"])
        return len(list(jsonschema.Draft202012Validator(SCHEMA).iter_errors(manifest)))

    # jsonschema takes a dozen frames for each level of a tree.
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(4000)
    yield count
    sys.setrecursionlimit(limit)


@pytest.mark.parametrize("name", VALID)
class TestValid:
    def test_library(self, name):
        assert text(read_all(FILES / name)) == text(VALID[name])
        report = ckptfmt.validate(FILES / name)
        assert (report.format, report.findings) == ("ckptfmt", [])

    def test_minimal_reader(self, name):
        assert text(read_minimally(FILES / name)) == text(VALID[name])

    def test_safetensors_library(self, name):
        if name.endswith("/"):
            for shard in json.loads((FILES / name / "ckptfmt.json").read_bytes()).get("shards", []):
                assert safetensors.deserialize((FILES / name / shard["name"]).read_bytes())
            return
        stored = dict(safetensors.deserialize((FILES / name).read_bytes()))
        keys = {"__metadata__": "__metadata__~2"} | ({"w": "key"} if "storage" in name else {})
        for weight in VALID[name]["weights"]:
            key = weight.get("tied_to", weight["name"])
            assert stored[keys.get(key, key)]["data"].hex() == weight["bytes"]

    def test_json_schema(self, name, schema_errors):
        assert schema_errors(FILES / name) == 0


@pytest.mark.parametrize("name", INVALID)
class TestInvalid:
    def test_library(self, name):
        with pytest.raises(ckptfmt.CheckpointError) as caught:
            read_all(FILES / name, format="ckptfmt")
        rule = INVALID[name]
        is_later = rule in ("version", "features")
        kind = ckptfmt.UnsupportedError if is_later else ckptfmt.InvalidFileError
        assert (type(caught.value), caught.value.rule) == (kind, rule)
        blamed = Path(caught.value.path)
        assert FILES / name in (blamed, blamed.parent)

    def test_detection_finds_no_other_reading(self, name):
        with pytest.raises(ckptfmt.CheckpointError):
            read_all(FILES / name)
        assert not ckptfmt.validate(FILES / name)

    def test_validate(self, name):
        report = ckptfmt.validate(FILES / name, format="ckptfmt")
        rules = [finding.id for finding in report.findings]
        # A bad shard is reported for each tensor that has a piece in it.
        assert rules == [INVALID[name]] * (max(len(rules), 1) if name.endswith("/") else 1)

    def test_minimal_reader_or_json_schema(self, name, schema_errors):
        if INVALID[name] == "manifest-schema":
            assert schema_errors(FILES / name) == 1
        else:
            with pytest.raises(minimal.Refused, match=f"^{INVALID[name]}$"):
                minimal.read(FILES / name)


def test_a_slot_gives_way_to_a_weight_of_its_flat_name():
    stored = dict(safetensors.deserialize((FILES / "valid/names.ckptfmt").read_bytes()))
    assert stored["optimizers/main/w/m~2"]["data"] == np.float32(-1).tobytes()


@pytest.mark.parametrize("size", [CHUNK, CHUNK + 1])
def test_both_readers_cut_the_same_chunks(tmp_path, size):
    path, values = tmp_path / "long.ckptfmt", np.random.default_rng(0).integers(0, 256, size, "u1")
    ckptfmt.save(Checkpoint(weights={"w": values}), path)
    assert np.array_equal(minimal.read(path)["weights"]["w"].values, values)

    path.write_bytes(path.read_bytes()[:-1] + bytes([values[-1] ^ 1]))
    with pytest.raises(minimal.Refused, match="data-checksum"):
        minimal.read(path)
    assert [finding.id for finding in ckptfmt.validate(path).findings] == ["data-checksum"]


def test_both_readers_cut_a_piece_into_chunks_from_its_own_start(tmp_path):
    path, values = tmp_path / "long", np.random.default_rng(0).integers(0, 256, CHUNK + 9, "u1")
    ckptfmt.save(Checkpoint(weights={"w": values}), path, max_shard_size=CHUNK + 1)
    assert np.array_equal(minimal.read(path)["weights"]["w"].values, values)


def test_each_rank_gets_the_view_that_is_described():
    def seen(view):
        checkpoint, main = view.checkpoint, view.checkpoint.optimizers["main"]
        tensors = checkpoint.weights["mean"], main.slots["w"]["error"]
        return (
            dict(checkpoint.state),
            dict(main.shared),
            [t.numpy().tolist() for t in tensors],
            view.stale,
        )

    with ckptfmt.load(FILES / "valid/folder-per-rank") as checkpoint:
        views = [seen(for_rank(checkpoint, rank)) for rank in range(4)]
    common = {"seed": 0, "log": "first"}, {"scale": 1}, [[[3, 4]], [[7, 8]]]
    second = {"seed": 1}, {"scale": 2}, [[[5, 6]], [[9, 10]]]
    assert views == [(*common, []), (*second, []), (*common, ["mean"]), (*common, [])]


def test_xxh3_agrees_with_the_library():
    data = np.random.default_rng(0).bytes(5000)
    for size in [*range(400), *range(1020, 1100), 2047, 2048, 2049, 5000]:
        assert xxh3.hexdigest(data[:size]) == xxhash.xxh3_64_hexdigest(data[:size]), size


def test_the_minimal_reader_needs_numpy_alone():
    script = (
        "import sys, numpy; before = set(sys.modules); from spec.minimal_reader import read;"
        "read('spec/conformance/valid/dtypes.ckptfmt');"
        "print({m.split('.')[0] for m in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=generate.FOLDER.parent)
    assert output.strip() == b"{'spec'}"


def test_the_json_schema_is_one():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
