import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import ckptfmt
from ckptfmt import Checkpoint, DType, Group, Optimizer
from ckptfmt._model.blob import CHUNK
from ckptfmt.testing import assert_same
from tests.converters.helpers import SHARDS, save, training_checkpoint

ONES = np.ones(3, "f4")


def run_at(step=1, lr=0.1, moment=ONES, **weights):
    optimizer = Optimizer(groups=[Group("w", {"lr": lr})], slots={"w": {"m": moment}})
    weights = {"w": np.array([1, np.nan, np.inf], "f4")} | weights
    return Checkpoint(
        weights=weights, optimizers={"main": optimizer}, step=step, state={"n": [step]}
    )


def of(array):
    return Checkpoint(weights={"w": array})


@pytest.mark.parametrize("suffix", ["pt", "onnx", "h5", "npz", "safetensors"])
def test_a_conversion_is_equal(tmp_path, run, suffix):
    for name in ("a", f"b.{suffix}"):
        ckptfmt.save(run_at(), tmp_path / name)
    assert run("diff", tmp_path / "a", tmp_path / f"b.{suffix}").stdout == "equal\n"


def test_every_kind_of_difference(tmp_path, run):
    ckptfmt.save(run_at(gone=ONES, grown=ONES[:], half=ONES[:]), tmp_path / "a")
    changed = run_at(
        2,
        0.2,
        ONES + np.float32([0, 0.5, 0.25]),
        new=ONES,
        grown=np.ones(4, "f4"),
        half=ONES.astype("f2"),
    )
    ckptfmt.save(changed, tmp_path / "b")
    report = json.loads(run("diff", tmp_path / "a", tmp_path / "b", "--json", status=1).stdout)
    assert (report["added"], report["removed"]) == (["new"], ["gone"])
    assert [item["name"] for item in report["reshaped"]] == ["grown", "half"]
    assert report["changed"] == [
        {"name": "optimizers/main/w/m", "max_error": 0.5, "count": 2, "size": 3}
    ]
    assert [item["name"] for item in report["values"]] == [
        "optimizers/main/groups/0/hyperparameters/lr",
        "step",
        "state/n/0",
    ]
    assert "2 of 3, by up to 0.5" in run("diff", tmp_path / "a", tmp_path / "b", status=1).stdout
    assert ckptfmt.diff(run_at(), run_at(2), weights_only=True)


def test_a_lost_optimizer_is_listed_by_its_tensors():
    assert ckptfmt.diff(run_at(), of(run_at().weights["w"])).removed == ["optimizers/main/w/m"]


def test_exactness():
    assert ckptfmt.diff(of(np.array([np.nan])), of(-np.array([np.nan])))
    assert not ckptfmt.diff(of(np.array([0.0])), of(np.array([-0.0])))
    [changed] = ckptfmt.diff(of(np.array([2**62, -1])), of(np.array([2**62 + 1, 1]))).changed
    assert (changed.count, changed.max_error) == (2, 2)


@pytest.mark.parametrize(("a", "b"), [(np.inf, 1.0), (1.0, np.nan), (np.inf, -np.inf)])
def test_no_tolerance_covers_what_is_not_finite(a, b):
    assert ckptfmt.diff(of(np.array([a])), of(np.array([b])), rtol=1e9).changed[0].max_error is None


def test_a_tolerance_compares_across_dtypes_and_chunks():
    values = np.random.default_rng(0).normal(size=CHUNK // 3).astype("f4")
    rounded = of(values.astype(DType.BFLOAT16.numpy()))
    assert ckptfmt.diff(of(values), rounded, rtol=2**-8)
    assert not ckptfmt.diff(of(values), rounded, rtol=2**-10)
    assert ckptfmt.diff(run_at(lr=0.1), run_at(lr=0.1001), atol=1e-3)


def adam(roles=("first_moment", "second_moment"), **variant):
    optimizer = Optimizer(
        algorithm="adam",
        variant=variant,
        slots={"w": {"m": ONES, "v": 2 * ONES}},
        roles=dict(zip("mv", roles, strict=True)),
    )
    return Checkpoint(weights={"w": ONES}, optimizers={"main": optimizer})


def test_swapped_roles_are_a_difference(tmp_path, run):
    swapped = adam(roles=("second_moment", "first_moment"))
    paths = save(adam(), tmp_path / "a"), save(swapped, tmp_path / "b")
    lines = run("diff", *paths, status=1).stdout.splitlines()
    assert [" ".join(line.split()) for line in lines] == [
        "2 differences",
        "differs optimizers/main/roles/m 'first_moment' -> 'second_moment'",
        "differs optimizers/main/roles/v 'second_moment' -> 'first_moment'",
    ]
    message = "optimizers/main/roles/m should be 'first_moment', but is 'second_moment'"
    with pytest.raises(AssertionError, match=message):
        assert_same(*paths)
    assert ckptfmt.diff(*paths, weights_only=True)


def test_another_variant_is_a_difference():
    added, inside = adam(epsilon="added"), adam(epsilon="inside the root")
    [difference] = ckptfmt.diff(added, inside, rtol=1).values
    assert difference.name == "optimizers/main/variant/epsilon"
    assert (difference.a, difference.b) == ("'added'", "'inside the root'")
    with pytest.raises(AssertionError, match="variant/epsilon should be 'added', but is absent"):
        assert_same(added, adam())


@pytest.mark.parametrize(
    "format", ["ckptfmt", "torch", "onnx", "hdf5", "npz", "safetensors", SHARDS]
)
def test_roles_and_variants_survive_a_conversion(tmp_path, format):
    checkpoint = training_checkpoint()
    optimizers = {**checkpoint.optimizers, "other": adam(epsilon="added").optimizers["main"]}
    checkpoint = replace(checkpoint, optimizers=optimizers)
    path = save(checkpoint, tmp_path / "converted", format)
    assert ckptfmt.diff(checkpoint, path)
    assert_same(checkpoint, path)


def test_the_readers_notes_are_passed_on(tmp_path):
    path = tmp_path / "arrays.pt"
    torch.save({"model": {"fc.weight": np.ones(2)}}, path)
    note = "no weights were found, so all of its tensors are in its state"
    assert ckptfmt.diff(path, Checkpoint()).notes == [f"{path}: {note}"]
    assert ckptfmt.validate(path).notes == [note]
    with pytest.raises(AssertionError, match=note):
        assert_same(Checkpoint(), path)


def layers(scales, **others):
    weights = {f"h.{index}.w": np.float32(scale) * ONES for index, scale in enumerate(scales)}
    return Checkpoint(weights=weights | others)


def shown(run, tmp_path, a, b, *options):
    paths = save(a, tmp_path / "a"), save(b, tmp_path / "b")
    lines = run("diff", *paths, *options, status=1).stdout.splitlines()
    return [" ".join(line.split()) for line in lines]


def test_the_largest_change_leads_and_alike_layers_fold(tmp_path, run):
    before, after = layers([1] * 6), layers([1.01, 1.015, 1.01, 41, 1.5, 1.01])
    assert shown(run, tmp_path, before, after) == [
        "6 differences",
        "weights, by relative change:",
        "h.3.w 40x 3 of 3, by up to 40",
        "h.4.w 50% 3 of 3, by up to 0.5",
        "h.{0..2,5}.w 1% to 1.5% 12 of 12, by up to 0.015",
    ]
    assert len(shown(run, tmp_path, before, after, "--all")) == 8


def test_the_rest_is_counted_and_shown_on_request(tmp_path, run):
    before = Checkpoint(weights={name: ONES.copy() for name in "abcdefghijklm"})
    after = Checkpoint(weights=dict.fromkeys("abcdefghijklm", 2 * ONES))
    assert shown(run, tmp_path, before, after)[-1] == "and 3 more, which --all lists"
    assert shown(run, tmp_path, before, after, "--all")[-1].startswith("m 100%")


def test_nothing_hides_the_weight_that_moved_most():
    def at(weight, bias, variance, count):
        others = {"b": bias * ONES, "bn.running_var": variance * ONES, "n": np.array(count)}
        optimizer = Optimizer(slots={"h.0.w": {"v": variance * ONES}})
        return replace(layers([weight], **others), optimizers={"main": optimizer})

    report = ckptfmt.diff(at(1, 0, 1, 1), at(1.5, 0.125, 1025, 100))
    assert [(item.name, item.part) for item in report.ranking] == [
        ("h.0.w", "weight"),
        ("b", "weight"),
        ("bn.running_var", "buffer"),
        ("n", "buffer"),
        ("optimizers/main/h.0.w/v", "slot"),
    ]
    assert [item.relative for item in report.ranking] == pytest.approx([0.5, 0.125, 1024, 99, 1024])
    assert [item.name for item in report.changed] == [item.name for item in report.ranking]


def test_what_turned_non_finite_comes_first(tmp_path, run):
    lines = shown(run, tmp_path, layers([1, 1]), layers([1e30, np.nan]))
    assert lines[2] == "h.1.w not finite 3 of 3 turned NaN or infinite"


@pytest.mark.parametrize("scale", [1.0, 1e300, 1j])
def test_the_relative_change_spans_chunks_and_does_not_overflow(scale):
    old, new = np.random.default_rng(0).normal(size=(2, CHUNK // 7))
    [ranked] = ckptfmt.diff(of(scale * old), of(scale * new)).ranking
    assert ranked.relative == pytest.approx(np.linalg.norm(new - old) / np.linalg.norm(old))


def test_rules_rename_the_first(tmp_path, run):
    rules = tmp_path / "rules.toml"
    rules.write_text('[[rule]]\nfrom = "w"\nto = "v"\n')
    renamed = Checkpoint(weights={"v": 2 * ONES})
    assert shown(run, tmp_path, of(ONES), renamed, "--rules", rules)[2].startswith("v 100%")
    assert ckptfmt.diff(of(2 * ONES), renamed, rules=rules)


def test_a_config_is_compared_by_its_keys():
    def with_config(text):
        return Checkpoint(state={"config.json": ckptfmt.Tensor(np.frombuffer(text, "u1"))})

    before = with_config(b'{"rope": {"theta": 100}, "layers": 2}')
    report = ckptfmt.diff(before, with_config(b'{"rope": {"theta": 5000}, "layers": 2, "x": true}'))
    assert not report.reshaped
    assert [(item.name, item.a, item.b) for item in report.values] == [
        ("state/config.json/rope/theta", "100", "5000"),
        ("state/config.json/x", "absent", "True"),
    ]
    for other in (b'{"rope":{"theta":100},"layers":2}', b"{", b"[" * 100_000):
        assert ckptfmt.diff(before, with_config(other)).reshaped


def test_floats_of_another_precision_are_ranked_too():
    report = ckptfmt.diff(of(ONES), of(3 * ONES.astype("f2")))
    assert (report.reshaped[0].name, report.ranking[0].relative) == ("w", pytest.approx(2))
