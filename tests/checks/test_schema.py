import codecs
import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ckptfmt
from ckptfmt import Checkpoint, Optimizer
from ckptfmt._checks.name_ranges import fold, unfold


def model(layers=12, words=50, **changes):
    weights = {"wte.weight": np.ones((words, 4), "f4")}
    for n in range(layers):
        weights |= {
            f"h.{n}.fc.weight": np.ones((4, 4), "f4"),
            f"h.{n}.bn.running_var": np.ones(4, "f4"),
        }
    weights |= {"head.weight": weights["wte.weight"], "head.bias": np.ones(words, "f4")}
    slots = {n: {"m": w} for n, w in weights.items() if "running" not in n and n != "head.weight"}
    optimizer = Optimizer(algorithm="sgd", slots=slots)
    whole = Checkpoint(
        weights=weights, optimizers={"main": optimizer}, step=1, state={"rng": {"a": 1}}
    )
    return replace(whole, **changes)


def with_weights(**changes):
    weights = {
        **model().weights,
        **{name.replace("_", "."): value for name, value in changes.items()},
    }
    return replace(
        model(), weights={name: value for name, value in weights.items() if value is not None}
    )


def with_slots(**slots):
    optimizer = model().optimizers["main"]
    return model(
        optimizers={"main": replace(optimizer, slots={**optimizer.slots, "h.3.fc.weight": slots})}
    )


@pytest.fixture
def check(tmp_path):
    def findings(checkpoint, text):
        (tmp_path / "schema.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        report = ckptfmt.validate(checkpoint, schema=tmp_path / "schema.toml")
        return [(item.id, item.tensor) for item in report.findings if item.id.startswith("schema")]

    return findings


def test_its_length_doesnt_grow_with_the_layers(check):
    text = ckptfmt.schema(model(200))
    assert '"h.{0..199}.fc.weight" = "float32[4, 4]"' in text
    assert len(text.splitlines()) == len(ckptfmt.schema(model(2)).splitlines()) < 35
    assert check(model(200), text) == []


SLOT = "optimizers/main/h.3.fc.weight/"


@pytest.mark.parametrize(
    ("checkpoint", "expected"),
    [
        (
            with_weights(h_3_fc_weight=None),
            [("schema-missing", "h.3.fc.weight"), ("schema-extra", SLOT + "m")],
        ),
        (with_weights(h_12_fc_weight=np.ones((4, 4), "f4")), [("schema-extra", "h.12.fc.weight")]),
        (with_weights(head_bias=np.ones(50, "f2")), [("schema-dtype", "head.bias")]),
        (with_weights(head_bias=np.ones((1, 50), "f4")), [("schema-shape", "head.bias")]),
        (
            with_weights(head_weight=np.ones((50, 4), "f4")),
            [("schema-tie", "head.weight"), ("schema-slot", "optimizers/main/head.weight/m")],
        ),
        (with_slots(), [("schema-slot", SLOT + "m")]),
        (with_slots(m=np.ones((4, 4), "f2")), [("schema-dtype", SLOT + "m")]),
        (with_slots(m=np.ones((4, 4), "f4"), v=1), [("schema-extra", SLOT + "v")]),
        (model(optimizers={}), [("schema-optimizer", None)]),
        (model(step=None), [("schema-counter", None)]),
        (model(state={}), [("schema-state", None)]),
    ],
)
def test_drift_is_found(check, checkpoint, expected):
    assert check(checkpoint, ckptfmt.schema(model())) == expected


EDITED = """\
state = ["rng/a"]
allow_extra = ["*.running_var"]
[dimensions]
width = 4
[weights]
"wte.weight" = "fp32|bf16[vocab, width]"
"h.{n}.fc.weight" = "*[width, *]"
head.weight = "F32"
head.bias = "torch.float32[vocab]"
[optimizers]
main = "*"
"""


def test_names_and_lengths_can_be_freed(check):
    assert check(model(3, words=70), EDITED) == []
    assert check(with_weights(head_bias=np.ones(51, "f4")), EDITED) == [
        ("schema-shape", "head.bias")
    ]
    assert check(model(0), EDITED) == [("schema-missing", "h.{n}.fc.weight")]


@pytest.mark.parametrize(
    "variant",
    [
        codecs.BOM_UTF8 + EDITED.encode(),
        EDITED.replace("\n", "\r\n").encode("utf-16"),
        EDITED.replace("[weights]", "[Weights]").replace("allow_extra", "Allow-Extra"),
    ],
)
def test_it_is_read_however_it_was_saved(check, variant):
    assert check(with_weights(head_bias=np.ones(50, "f2")), variant) == [
        ("schema-dtype", "head.bias")
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("allow_extra", "allow_extras", "line 2: unknown key 'allow_extras'; did you mean"),
        ("fp32|", "fp33|", "line 6: there is no dtype 'fp33'"),
        ("width, *]", "width *", "line 7: .* is not like"),
        ("{n}", "{9..2}", "line 7: .* has a range"),
        ("{n}", "{0..99999}{0..99999}", "line 7: .* more than"),
        ("width = 4", "width = 'four'", "line 3: dimensions: Expected `int`"),
        ('"F32"', "F32", "line 8"),
        (EDITED, "", "requires nothing"),
    ],
)
def test_a_mistake_gives_the_line(check, old, new, message):
    with pytest.raises(ckptfmt.InvalidFileError, match=f"schema.toml: .*{message}"):
        check(model(), EDITED.replace(old, new))


@given(st.dictionaries(st.text("ab.0129", max_size=6), st.booleans()))
def test_folding_loses_nothing(items):
    unfolded = [(name, value) for pattern, value in fold(items).items() for name in unfold(pattern)]
    assert sorted(unfolded) == sorted(items.items())


def test_any_name_stays_text(check):
    names = ['"\n[weights]\x7f\x1b', "a*", "h.{0..3}", "{1}", "\\", "\\{2}", "", "é😀"]
    weights = {name: np.ones(1) for name in names} | dict.fromkeys(["x*", "y{n}"], np.ones(2))
    slots = {name: {name: np.ones(1)} for name in names[:4]}
    checkpoint = Checkpoint(
        weights=weights, optimizers={"o\n*": Optimizer(slots=slots)}, state=dict.fromkeys(names)
    )
    assert check(checkpoint, text := ckptfmt.schema(checkpoint)) == []
    assert ("schema-extra", "ab") in check(
        replace(checkpoint, weights={**weights, "ab": np.ones(1)}), text
    )


def test_every_real_checkpoint_meets_its_own_schema_in_any_format(corpus, check):
    folder, index = corpus
    for path in index:
        ckptfmt.convert(folder / path, native := io.BytesIO())
        assert check(native, ckptfmt.schema(folder / path)) == [], path


def test_what_is_not_described_is_not_checked_but_a_misspelt_tie_is_found(check):
    assert check(model(), 'step = true\n[ties]\nhed = "wte.weight"') == [("schema-tie", "hed")]


@pytest.mark.parametrize("suffix", ["ckptfmt", "pt", "safetensors", "onnx", "h5", "npz"])
def test_a_schema_never_replaces_a_checkpoint(tmp_path, run, suffix):
    ckptfmt.save(model(1), path := tmp_path / f"run.{suffix}", fsync=False)
    before = path.read_bytes()
    with pytest.raises(ckptfmt.RefusedError, match="checkpoint"):
        ckptfmt.schema(model(), path)
    run("schema", path, "-o", path, "--force", status=1)
    assert path.read_bytes() == before


@pytest.mark.parametrize("format", ["ckptfmt", "safetensors"])
def test_nor_any_part_of_a_sharded_one(tmp_path, format):
    folder = tmp_path / "run"
    ckptfmt.save(model(1), folder, format=format, max_shard_size=512, fsync=False)
    with pytest.raises(ckptfmt.StorageError, match="it is a folder"):
        ckptfmt.schema(model(), folder)
    for path in folder.iterdir():
        with pytest.raises(ckptfmt.RefusedError):
            ckptfmt.schema(model(), path)
    assert ckptfmt.diff(model(1), folder)


@pytest.mark.parametrize("old", [b"", EDITED.encode(), EDITED.encode("utf-16")])
def test_a_schema_replaces_an_older_one(tmp_path, old):
    (path := tmp_path / "schema.toml").write_bytes(old)
    assert ckptfmt.schema(model(), path) == path.read_text()


def test_the_example_of_the_specification(tmp_path):
    page = (Path(__file__).parents[2] / "spec/schema.md").read_text("utf-8")
    (path := tmp_path / "example.toml").write_text(page.split("```toml\n")[1].split("```")[0])
    words = np.ones((5, 768), "f4")
    layers = {f"h.{n}.fc.weight": np.ones((2, 768), "f4") for n in range(12)}
    trained = {"wte.weight": words, **{n: w for n, w in layers.items() if n != "h.0.fc.weight"}}
    slots = {n: {"exp_avg": w, "exp_avg_sq": w, "step": np.array(1)} for n, w in trained.items()}
    checkpoint = Checkpoint(
        weights={"wte.weight": words, "head.weight": words, **layers, "aux.x": np.ones(1)},
        optimizers={"main": Optimizer(algorithm="adamw", slots=slots)},
        step=1,
        state={"scheduler": {}, "global_rng": {"torch": b""}},
    )
    assert ckptfmt.validate(checkpoint, schema=path).ok
    assert not ckptfmt.validate(replace(checkpoint, step=None, state={}), schema=path).ok
