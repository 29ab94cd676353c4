import codecs
import io
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

import ckptfmt
import ckptfmt.torch
from ckptfmt import Checkpoint, Group, Optimizer, RefusedError, rules
from ckptfmt._rules import engine
from ckptfmt.rules import Drop, Move

W = np.arange(12, dtype=np.float32).reshape(4, 3)


def trained(**weights):
    """Each weight's moment is its negative."""
    slots = {name: {"m": -value, "step": 7} for name, value in weights.items()}
    optimizer = Optimizer(groups=[Group(list(weights), {"lr": 1})], slots=slots)
    return Checkpoint(weights=weights, optimizers={"main": optimizer})


def converted(checkpoint, given, **options):
    ckptfmt.save(checkpoint, source := io.BytesIO())
    ckptfmt.convert(source, result := io.BytesIO(), rules=given, **options)
    return ckptfmt.load(result)


@pytest.fixture
def typed(tmp_path):
    def write(text):
        (tmp_path / "rules.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "rules.toml"

    return write


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ('from = "a"\nto = "x"', {"x": W, "b": W + 20}),
        ('from = "a"\nsteps = ["transpose"]', {"a": W.T, "b": W + 20}),
        (
            'from = "*"\nto = "*.w"\nsteps = [{reshape = [-1, 2]}]',
            {"a.w": W.reshape(6, 2), "b.w": W.reshape(6, 2) + 20},
        ),
        ('from = "a"\nsteps = [{flip = [0, 1]}]', {"a": W[::-1, ::-1], "b": W + 20}),
        ('from = "a"\nsteps = [{slice = {axis = 1, stop = -1}}]', {"a": W[:, :2], "b": W + 20}),
        ('from = "a"\nsteps = [{reorder = [1, 0]}]', {"a": W[[2, 3, 0, 1]], "b": W + 20}),
        ('from = "a"\nsteps = [{take = [[3, 4], [0, 2]]}]', {"a": W[[3, 0, 1]], "b": W + 20}),
        ('from = "a"\nsteps = [{pad = 5}]', {"a": np.pad(W, [(0, 1), (0, 0)]), "b": W + 20}),
        (
            'from = "a"\nto = ["q", "k"]\nsteps = [{split = [1, 3]}]',
            {"q": W[:1], "k": W[1:], "b": W + 20},
        ),
        ('from = ["b", "a"]\nto = "x"\nsteps = [{concatenate = 1}]', {"x": np.hstack([W + 20, W])}),
        ('from = "a"\nto = ["x", "y"]', {"x": W, "y": W, "b": W + 20}),
        ('from = "a"\nto = "x"\nkeep = true', {"a": W, "x": W, "b": W + 20}),
        ('from = ["a", "b"]\nto = ["b", "a"]', {"b": W, "a": W + 20}),
        ('add_prefix = "net"', {"net.a": W, "net.b": W + 20}),
        ('select = "b"', {"b": W + 20}),
        ('drop = ["b"]', {"a": W}),
    ],
)
def test_slots_and_groups_follow_their_weight(typed, rule, expected):
    path = typed(f"[[rule]]\n{rule}")
    result = converted(trained(a=W, b=W + 20), path)
    optimizer = result.optimizers["main"]
    assert list(result.weights) == optimizer.parameters == list(optimizer.groups[0].parameters)
    assert (list(result.weights), result.aliases) == (list(expected), {})
    for name, values in expected.items():
        np.testing.assert_array_equal(result.weights[name], values, strict=True)
        np.testing.assert_array_equal(optimizer.slots[name]["m"], -values, strict=True)
        assert optimizer.slots[name]["step"] == 7
    text = rules.dumps(rules.read(path))
    assert rules.dumps(rules.read(typed(text))) == text


@pytest.mark.parametrize(
    ("step", "text"),
    [
        (rules.Reshape([]), "{ reshape = [] }"),
        (rules.Flip(range(2)), "{ flip = [0, 1] }"),
        (rules.Reorder(np.array([1, 0])), "{ reorder = [1, 0] }"),
        (rules.Scale(np.float32(0.5)), "{ scale = 0.5 }"),
    ],
)
def test_steps_from_python_are_written_as_toml(typed, step, text):
    written = rules.dumps(rules.Rules([Move("a", steps=[step]), Drop([])]))
    assert text in written
    assert rules.dumps(rules.read(typed(written))) == written


@pytest.mark.parametrize("to", [[], ()])
def test_a_move_needs_somewhere_to_go(to):
    with pytest.raises(ckptfmt.UsageError, match="needs names"):
        Move("a", to)


def test_prefixes_are_whole_segments_and_collisions_are_found():
    checkpoint = trained(
        **{"_orig_mod.module.fc.weight": W, "submodule.w": W + 1, "modules.w": W + 2}
    )
    strip = [rules.StripPrefix("_orig_mod."), rules.StripPrefix("module")]
    assert list(converted(checkpoint, strip).weights) == ["fc.weight", "submodule.w", "modules.w"]
    with pytest.raises(RefusedError, match="rule 1: 'module.w' would become 'w', which is there"):
        converted(trained(**{"module.w": W, "w": W + 1}), strip[1:])


def test_patterns_fill_the_other_names():
    checkpoint = trained(
        **{f"h.{n}.{part}": W + n for n in (0, 10) for part in "qk"}, **{"h.x.y.q": W * 2}
    )
    result = converted(checkpoint, [Move(["h.{n}.q", "h.{n}.k"], "qk{n}", [rules.Concatenate()])])
    assert list(result.weights) == ["qk0", "qk10", "h.x.y.q"]


def test_a_tied_weight_changes_under_all_its_names():
    tied = Checkpoint(weights={"wte": W, "head": W}, optimizers=trained(wte=W).optimizers)
    grown = converted(
        tied, [Move("head", steps=[rules.Pad(6, value="mean")]), Move("wte", "embed")]
    )
    assert (grown.aliases, grown.optimizers["main"].parameters) == ({"head": "embed"}, ["head"])
    assert grown.weights["embed"][5].tolist() == W.mean(0).tolist()
    assert not grown.optimizers["main"].slots["head"]["m"][4:].any()


def test_a_slot_becomes_a_weight_or_another_slot():
    exported = converted(trained(a=W), [Move("optimizers/main/*/m", "*", replace=True)])
    np.testing.assert_array_equal(exported.weights["a"], -W)
    renamed = converted(
        trained(a=W),
        [Move("optimizers/main/*/m", "optimizers/main/*/v"), Drop("optimizers/*/step")],
    )
    assert list(renamed.optimizers["main"].slots["a"]) == ["v"]


def test_folding_agrees_with_torch_and_says_that_slots_cannot_follow():
    conv, norm = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3, eps=1e-3)
    model = nn.ModuleDict({"conv": conv, "bn": norm})
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    norm(conv(torch.randn(4, 2, 3, 3))).exp().sum().backward()
    optimizer.step()
    checkpoint, expected = (
        ckptfmt.torch.capture(model, optimizer),
        nn.utils.fuse_conv_bn_eval(conv.eval(), norm.eval()),
    )
    names = [
        "conv.weight",
        "conv.bias",
        "bn.weight",
        "bn.bias",
        "bn.running_mean",
        "bn.running_var",
    ]
    fold = (names, names[:2], [rules.FoldBatchNorm(1e-3)])
    with pytest.raises(RefusedError, match="fold_batch_norm has no meaning for them"):
        converted(checkpoint, [Move(*fold)])
    result = converted(checkpoint, [Move(*fold, slots="drop")])
    for name, parameter in expected.named_parameters("conv"):
        np.testing.assert_allclose(result.weights[name], parameter.detach(), atol=1e-6)
    assert not result.optimizers["main"].slots


def test_unbound_slots_dont_stay_behind_a_changed_weight():
    unbound = Optimizer(slots={"#0": {"m": W[:3]}}, binding="unbound")
    checkpoint = Checkpoint(weights={"a": W[:3]}, optimizers={"main": unbound})
    assert converted(checkpoint, [Move("a", "b")], dtype="bf16").optimizers["main"].slots
    with pytest.raises(RefusedError, match="unbound"):
        converted(checkpoint, [Move("a", steps=[rules.Transpose()])])


@pytest.mark.parametrize("dtype", ["fp16", "F16", "torch.float16", "half", np.float16])
def test_dtype_leaves_integers_and_slots_alone(dtype):
    result = converted(trained(w=W, ids=np.arange(3)), None, dtype=dtype)
    assert [tensor.dtype for tensor in result.weights.values()] == ["float16", "int64"]
    assert result.optimizers["main"].slots["w"]["m"].dtype == "float32"


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(7e4, "float16"), (500.0, "F8_E4M3"), (9.0, "float4_e2m1fn"), (-1, "uint8"), (300, "int8")],
)
@pytest.mark.parametrize("dry_run", [False, True])
def test_a_cast_that_overflows_names_the_tensor(value, dtype, dry_run):
    checkpoint = Checkpoint(weights={"w": np.array([1, value])})
    with pytest.raises(RefusedError, match=f"'w' holds {value}, which overflows"):
        converted(checkpoint, [Move("w", steps=[rules.Cast(dtype)])], dry_run=dry_run)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ('from = "c*"', "line 4): 'c*' matches nothing"),
        ('strip_prefix = "module"', "line 4): 'module.*' matches nothing"),
        ('from = "*"\nto = "x"', "line 4): both 'b' and 'a' would become 'x'"),
        ('from = "a"\nto = "*"', "has a wildcard that the first `from` lacks"),
        ('from = ["a", "z"]\nto = "x"', "there is no tensor 'z'"),
        ('form = "a"', "line 4): unknown key 'form'; did you mean 'from'?"),
        ('from = "a"\ntranspose = true', "transpose goes in the steps"),
        ('from = "a"\nsteps = [{pad = {lenght = 5}}]', "pad: unknown key 'lenght'"),
        ('from = "a"\nsteps = [{pad = "5"}]', "Expected `int`"),
        ('from = "a"\nsteps = ["pad"]', "length is missing"),
        ('from = "a"\nsteps = [{cast = "fp17"}]', "line 4): cast: there is no dtype 'fp17'"),
        ('from = "a"\nsteps = [{reshape = [5]}]', "reshape of 'a': float32[4, 3] cannot have"),
        ('from = "a"\nsteps = [{slice = {stop = 9}}]', "reaches past the end"),
        ('from = "a"\nsteps = [{split = 2}]', "2 tensors, for 1 names"),
        ("from = a", "line 5"),
    ],
)
def test_a_mistake_says_where(typed, rule, message):
    with pytest.raises(ckptfmt.CheckpointError) as caught:
        converted(trained(a=W, b=W + 1), typed(f'[[rule]]\nfrom = "a"\n\n[[rule]]\n{rule}'))
    assert "rules.toml" in str(caught.value)
    assert message in str(caught.value)


CLEAN = '[[rule]]\nfrom = "é"\nslots = "drop"\nsteps = [{ cast = "float16" }]\n'


@pytest.mark.parametrize(
    "variant",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-16-le"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        '[[Rule]]\nFROM = "é"\nSlots = "DROP"\nsteps = { Cast = "FP16" }',
    ],
)
def test_a_file_is_read_however_it_was_saved(typed, variant):
    assert rules.read(typed(variant)) == rules.read(typed(CLEAN))


def test_another_encoding_is_refused_with_its_line(typed):
    with pytest.raises(ckptfmt.InvalidFileError, match="line 2 is not utf-8; save the file as"):
        rules.read(typed(CLEAN.encode("cp1252")))


def test_a_stranded_slot_is_listed_with_its_weight():
    source = trained(**{"block/a": W, "b": W + 1})
    outcome = engine.apply(source, rules.Rules([Move("block/a", "c", [rules.Exp()])]))
    slots = ["optimizers/main/block/a/m", "optimizers/main/block/a/step"]
    assert list(outcome.stranded) == slots
    assert outcome.stranded_parameters == dict.fromkeys(slots, "block/a")


def test_any_name_survives_being_written_as_a_rule(tmp_path):
    names = ['"\n[[rule]]\x7f\x1b', "a*b", "a{n}\\", "\U0001f600"]
    values = [W * n for n in range(1, 5)]
    ckptfmt.save(Checkpoint(weights=dict(zip(names, values, strict=True))), tmp_path / "target")
    source = Checkpoint(
        weights=dict(zip([f"{name}]" for name in names], values[::-1], strict=True))
    )
    assert ckptfmt.match(tmp_path / "target", source, tmp_path / "rules.toml").proven
    assert ckptfmt.fingerprint(converted(source, tmp_path / "rules.toml")) == ckptfmt.fingerprint(
        tmp_path / "target"
    )


def test_patterns_excuse_extra_and_missing_tensors_and_their_slots(typed):
    ckptfmt.save(trained(a=W, new=W + 1), target := io.BytesIO())
    source = trained(a=W, old=W + 2, older=W + 3)
    with pytest.raises(RefusedError) as caught:
        ckptfmt.reset(
            target, source, None, rules=typed('ignore_extra = "old"\nkeep_missing = ["n*"]')
        )
    report = caught.value.report
    assert ([item.name for item in report.extra], report.missing) == (
        ["older", "optimizers/main/older/m"],
        [],
    )


def test_a_dry_run_prints_the_account_and_writes_nothing(tmp_path, typed, run):
    ckptfmt.save(trained(a=W, b=W + 1), tmp_path / "in")
    path = typed('[[rule]]\nfrom = "a"\nto = "x"\nsteps = ["transpose"]\n[[rule]]\ndrop = "b"')
    text = run("convert", tmp_path / "in", tmp_path / "out.h5", "--rules", path, "--dry-run").stdout
    assert "made x from a by transpose" in text
    assert "dropped optimizers/main/b/m" in text
    assert sorted(file.name for file in tmp_path.iterdir()) == ["in", "rules.toml"]


def test_memory_stays_at_about_one_tensor(tmp_path):
    one = np.ones((2048, 4096), np.float32)
    ckptfmt.save(
        Checkpoint(weights={str(n): one[:] for n in range(6)}), tmp_path / "in", fsync=False
    )
    tracemalloc.start()
    ckptfmt.convert(
        tmp_path / "in", tmp_path / "out", rules=[Move("*", steps=[rules.Flip([0])])], fsync=False
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * one.nbytes


class Net(nn.Module):
    def __init__(self, name, words, flipped):
        super().__init__()
        self.name, self.flipped = name, flipped
        self.embedding = nn.Embedding(words, 4)
        self.register_parameter(name, nn.Parameter(torch.randn(4, 4)))

    def loss(self, words):
        weight = self.get_parameter(self.name)
        return (
            (self.embedding(torch.arange(words)) @ (weight.T if self.flipped else weight))
            .sin()
            .sum()
        )


def steps(model, optimizer, words):
    for _ in range(5):
        optimizer.zero_grad()
        model.loss(words).backward()
        optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("by_hand_too", ["weights and moments", "weights"])
def test_surgery_by_rules_equals_surgery_by_hand(tmp_path, by_hand_too):
    old = Net("fc", 10, False)
    steps(old, old_optimizer := torch.optim.AdamW(old.parameters(), 0.1), 10)
    ckptfmt.torch.save(tmp_path / "old", old, old_optimizer)
    by_rules, by_hand = Net("head", 12, True), Net("head", 12, True)
    restored, expected = (
        torch.optim.AdamW(model.parameters(), 0.1) for model in (by_rules, by_hand)
    )
    with pytest.raises(RefusedError, match=r"float32\[12, 4\] in the target"):
        ckptfmt.torch.restore(tmp_path / "old", by_rules, restored)
    surgery = [
        Move("fc", "head", [rules.Transpose()]),
        Move("embedding.weight", steps=[rules.Pad(12)]),
    ]
    ckptfmt.torch.restore(tmp_path / "old", by_rules, restored, rules=surgery)

    operations = [lambda t: t.T.contiguous(), lambda t: torch.cat([t, torch.zeros(2, 4)])]
    for before, after, operation in zip(
        old.parameters(), by_hand.parameters(), operations, strict=True
    ):
        after.data = operation(before.data)
        if "moments" in by_hand_too:
            expected.state[after] = {
                k: operation(v) if v.ndim else v for k, v in old_optimizer.state[before].items()
            }
    steps(by_rules, restored, 12)
    steps(by_hand, expected, 12)
    assert all(map(torch.equal, by_rules.parameters(), by_hand.parameters())) == (
        "moments" in by_hand_too
    )


def test_factored_moments_swap_under_a_transposition():
    def build(shape):
        model = nn.Linear(*shape, bias=False)
        return model, torch.optim.Adafactor(model.parameters())

    (model, optimizer), (turned, its_optimizer) = build((3, 5)), build((5, 3))
    for step in range(2):
        model.weight.grad = torch.randn(5, 3)
        turned.weight.grad = model.weight.grad.T.contiguous()
        optimizer.step()
        its_optimizer.step()
        if not step:
            saved = ckptfmt.torch.capture(model, optimizer)
            ckptfmt.torch.restore(
                saved, turned, its_optimizer, rules=[Move("*", steps=[rules.Transpose()])]
            )
    torch.testing.assert_close(turned.weight.T, model.weight)
    with pytest.raises(RefusedError, match="factored"):
        converted(saved, [Move("*", steps=[rules.Pad(6)])])


def test_many_stars_dont_take_for_ever():
    with pytest.raises(RefusedError, match="matches nothing"):
        converted(trained(**{"a" * 200: W}), [Drop("*a" * 50 + "b")])


def test_an_empty_file_is_not_taken_for_no_rules(typed):
    with pytest.raises(ckptfmt.InvalidFileError, match="no rules"):
        rules.read(typed(""))


def test_a_replaced_weight_takes_its_slots_with_it():
    checkpoint = Checkpoint(weights={"a": W, "b": W + 1}, optimizers=trained(b=W).optimizers)
    result = converted(checkpoint, [Move("a", "b", [rules.Pad(6)], replace=True)])
    assert (result.weights["b"].shape, dict(result.optimizers["main"].slots)) == ((6, 3), {})


def test_a_pending_gradient_is_padded_with_zeros():
    optimizer = Optimizer(slots={"a": {"grad": W}}, roles={"grad": "gradient"})
    checkpoint = Checkpoint(weights={"a": W}, optimizers={"main": optimizer})
    result = converted(checkpoint, [Move("a", steps=[rules.Pad(5, value=1)])])
    assert (result.weights["a"][4, 0], result.optimizers["main"].slots["a"]["grad"][4, 0]) == (1, 0)


@pytest.mark.parametrize(
    ("dtype", "step"),
    [("f2", rules.Scale(1e9)), ("f2", rules.Pad(5, value=1e9)), ("i1", rules.Pad(5, value=300))],
)
def test_no_step_overflows_unnoticed(dtype, step):
    with pytest.raises(RefusedError, match="overflows"):
        converted(Checkpoint(weights={"a": W.astype(dtype)}), [Move("a", steps=[step])])
