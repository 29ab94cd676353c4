"""What `match` asks about rather than guesses, and the `layout` step as it is typed."""

import numpy as np
import pytest

import ckptfmt
from ckptfmt import Checkpoint, Group, Optimizer
from ckptfmt.rules import Layout, Move, Rules, dumps, read


def sources(report):
    assert not report.unmatched
    return {matched.target: matched.sources[0] for matched in report.matched}


def questions(report):
    return " ".join(report.unmatched.values())


def test_sorted_keys_give_no_order(files, run, tmp_path):
    target, source = files(
        {"down.kernel": (4, 4), "up.kernel": (4, 4)}, {"w2.weight": (4, 4), "w1.weight": (4, 4)}
    )
    command = ["match", target, source, "-o", tmp_path / "rules.toml", "--force"]
    assert "--assume pairs=" in run(*command, status=1).output
    run(*command, "--assume", "pairs=up:w2")
    run("reset", target, source, "--rules", tmp_path / "rules.toml", "-o", tmp_path / "o.ckptfmt")
    new, old = (ckptfmt.load(path).weights for path in (tmp_path / "o.ckptfmt", source))
    np.testing.assert_array_equal(new["down.kernel"].numpy(), old["w1.weight"].numpy().T)


def test_numbers_give_order_where_the_alphabet_does_not(files):
    target = dict.fromkeys(sorted(f"Dense_{n}.kernel" for n in range(11)), (2, 2))
    source = dict.fromkeys(sorted(f"{2 * n}.weight" for n in range(11)), (2, 2))
    assert sources(ckptfmt.match(*files(target, source))) == {
        f"Dense_{n}.kernel": f"{2 * n}.weight" for n in range(11)
    }


def test_a_sorted_torch_file_gives_no_order(files):
    paths = files(
        {"Dense_0.kernel": (4, 4), "Dense_1.kernel": (4, 4)},
        {"last.weight": (4, 4), "start.weight": (4, 4)},
    )
    assert 'assume={"pairs": ' in questions(ckptfmt.match(*paths))


def test_names_outrank_order_and_may_cross(files, tmp_path):
    target = {"a.kernel": (2, 2), "a.bias": (2,), "b.kernel": (2, 2), "b.bias": (2,)}
    paths = files(target, {"b.weight": (2, 2), "b.bias": (2,), "a.weight": (2, 2), "a.bias": (2,)})
    assert sources(ckptfmt.match(*paths))["a.kernel"] == "a.weight"
    rules = ckptfmt.match(*paths, assume={"pairs": {"a": "b"}}).rules
    ckptfmt.reset(*paths, tmp_path / "new.ckptfmt", rules=rules)
    new, old = (ckptfmt.load(path).weights for path in (tmp_path / "new.ckptfmt", paths[1]))
    np.testing.assert_array_equal(new["a.bias"].numpy(), old["b.bias"].numpy())
    np.testing.assert_array_equal(new["b.bias"].numpy(), old["a.bias"].numpy())


def test_a_final_norm_is_told_from_those_of_the_blocks(files):
    target = {"LayerNorm_0.scale": (4,)}
    source = {}
    for n in range(2):
        target |= {f"Block_{n}.Dense_0.kernel": (4, 4), f"Block_{n}.LayerNorm_0.scale": (4,)}
        source |= {f"h.{n}.ln.weight": (4,), f"h.{n}.fc.weight": (4, 4)}
    source_of = sources(ckptfmt.match(*files(target, {"final.weight": (4,), **source})))
    assert source_of["LayerNorm_0.scale"] == "final.weight"
    assert source_of["Block_1.LayerNorm_0.scale"] == "h.1.ln.weight"


def test_an_embedding_and_a_head_of_one_shape(files):
    paths = files(
        {"Dense_0.kernel": (4, 9), "Embed_0.embedding": (9, 4)},
        {"wte.weight": (9, 4), "head.weight": (9, 4)},
    )
    assert len(ckptfmt.match(*paths).unmatched) == 2
    rules = ckptfmt.match(*paths, assume={"pairs": "Embed_0:wte"}).rules.rules
    assert {rule.source: rule.steps[0].kind for rule in rules} == {
        "wte.weight": "embedding",
        "head.weight": "dense",
    }


def test_a_multiple_of_the_channels_that_is_no_square(files):
    paths = files(
        {"Conv_0.kernel": (3, 3, 1, 4), "Dense_0.kernel": (8, 2)},
        {"stem.weight": (4, 1, 3, 3), "fc.weight": (2, 8)},
    )
    assert 'assume={"flatten": "fc:CHANNELS' in questions(ckptfmt.match(*paths))
    for answer, layout in (
        ("fc:4", Layout("dense_after_flatten", "torch", "flax", channels=4)),
        ("none", Layout("dense", "torch", "flax")),
    ):
        assert ckptfmt.match(*paths, assume={"flatten": answer}).rules.rules[-1].steps == (layout,)
    for wrong in ({"flatten": "fc:3"}, {"flatten": "fx:4"}, {"flatten": "fc"}, {"flipped": "x"}):
        with pytest.raises(ckptfmt.UsageError):
            ckptfmt.match(*paths, assume=wrong)


def test_square_matrices_among_input_major_ones_are_not_taken_for_linear(files):
    target = {"fc.kernel": (2, 8), "fc.bias": (8,), "proj.kernel": (2, 2), "proj.bias": (2,)}
    source = {name.replace("kernel", "weight"): shape for name, shape in target.items()}
    assert ckptfmt.match(*files(target, source)).unmatched.keys() == target.keys()


def test_a_bias_on_one_side_only_is_unmatched(files):
    report = ckptfmt.match(*files({"fc.kernel": (2, 3)}, {"fc.weight": (3, 2), "fc.bias": (3,)}))
    assert (list(report.unmatched), list(report.unused)) == (
        ["fc.kernel"],
        ["fc.weight", "fc.bias"],
    )


def test_merged_biases_are_summed_but_their_moments_are_not(tmp_path):
    ones = np.ones(4, "f4")
    slots = {name: {"m": 3 * ones, "average": n * ones} for n, name in enumerate("ab", 1)}
    optimizer = Optimizer(
        groups=[Group(["a", "b"])], slots=slots, roles={"m": "first_moment", "average": "average"}
    )
    run = Checkpoint(weights={"a": ones, "b": 4 * ones}, optimizers={"main": optimizer})
    ckptfmt.save(run, tmp_path / "run.ckptfmt")
    there = Move(["a", "b"], "c", [Layout("lstm_bias", "torch", "keras")])
    back = Move("c", ["a", "b"], [Layout("lstm_bias", "keras", "torch")])

    def values(rules):
        ckptfmt.convert(tmp_path / "run.ckptfmt", tmp_path / "new.ckptfmt", rules=rules)
        with ckptfmt.load(tmp_path / "new.ckptfmt") as new:
            slots = new.optimizers["main"].slots
            return {
                n: [t.numpy()[0] for t in (w, *slots[n].values())] for n, w in new.weights.items()
            }

    assert values([there]) == {"c": [5, 3, 3]}
    assert values([there, back]) == {"a": [5, 3, 3], "b": [0, 3, 0]}
    report = ckptfmt.reset(tmp_path / "new.ckptfmt", run, None, rules=[there, back])
    assert "twice as fast" in " ".join(report.warnings)


def test_a_rule_that_merges_biases_says_so(files):
    keras = {"cell/kernel": (3, 8), "cell/recurrent_kernel": (2, 8), "cell/bias": (8,)}
    torch = {"weight_ih": (8, 3), "weight_hh": (8, 2), "bias_ih": (8,), "bias_hh": (8,)}
    report = ckptfmt.match(*files(keras, torch))
    assert ["twice as fast" in rule.evidence for rule in report.rules.rules] == [False, True, False]
    assert "twice as fast" in report.advice[-1]


def test_a_layout_is_written_as_it_is_read(tmp_path):
    rules = Rules([Move("w", steps=[Layout("attention_input", "torch", "flax", heads=2)])])
    text = dumps(rules)
    assert 'layout = { kind = "attention_input", from = "torch", to = "flax", heads = 2 }' in text
    (tmp_path / "rules.toml").write_text(text.replace("torch", "Torch"))
    assert read(tmp_path / "rules.toml").rules[0].steps == rules.rules[0].steps


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ('kind = "dense", to = "keras"', "from is missing"),
        ('kind = "linear", from = "torch", to = "keras"', "not one of dense"),
        ('kind = "dense", from = "torch", to = "tf"', "not one of torch"),
        ('kind = "dense", from = "torch", to = "keras", channels = 2', "takes no channels"),
        ('kind = "dense_after_flatten", from = "keras", to = "torch"', "needs channels"),
        ('kind = "attention_input", from = "torch", to = "flax", heads = 0', "needs heads"),
        ('kind = "attention_input", from = "torch", to = "flax", heads = 3', "cannot have"),
        ('kind = "conv", from = "torch", to = "keras"', "has 3 or 4 or 5 axes"),
        ('kind = "lstm", from = "flax", to = "keras"', "is 4 tensors, not 1"),
    ],
)
def test_a_wrong_layout_is_an_error(arguments, complaint, files, tmp_path):
    rules = tmp_path / "rules.toml"
    rules.write_text(f'[[rule]]\nfrom = "w"\nsteps = [{{ layout = {{ {arguments} }} }}]\n')
    with pytest.raises(ckptfmt.CheckpointError, match=f"line 1.*{complaint}"):
        ckptfmt.convert(files({}, {"w": (4, 4)})[1], tmp_path / "new.ckptfmt", rules=rules)
