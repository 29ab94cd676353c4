"""What the torch, Keras and JAX adapters all promise. Every test here runs on each of them."""

import importlib
import io
import os
import random
import signal
import sys
import warnings
from collections import deque
from dataclasses import replace

import numpy as np
import pytest

import ckptfmt
from ckptfmt import CheckpointWarning, Manager, RefusedError, UsageError
from ckptfmt._model.checkpoint import rename_parameters
from ckptfmt.rules import Move
from ckptfmt.testing import assert_same

os.environ.setdefault("KERAS_BACKEND", "jax")

pytestmark = [
    pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning"),
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),
]


def matrix(rng):
    return rng.uniform(0.1, 1, (2, 2)).astype("float32")


class Run:
    """A model with one matrix for each layer, and Adam. They have one shape, so a mix-up fits.

    Subclasses read and train it by their framework's own calls.
    """

    # Whether a restore changes the model and the optimizer that it is given.
    is_in_place = True

    def __init__(self, seed, layers=("a", "b"), *, steps=0, rate=0.5, is_reversed=False):
        self.rng, self.layers = np.random.default_rng(seed), layers
        self.build(layers[::-1] if is_reversed else layers, rate)
        for _ in range(steps):
            self.update({layer: matrix(self.rng) for layer in layers})

    def save(self, destination=None, **options):
        destination = destination or io.BytesIO()
        self.adapter.save(destination, self.model, self.optimizer, **options)
        return destination

    def capture(self, **options):
        return self.adapter.capture(self.model, self.optimizer, **options)

    def restore(self, source, **options):
        return self.adopt(self.adapter.restore(source, self.model, self.optimizer, **options))

    def take_weights(self, source, **options):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*gathered for the old weights")
            return self.restore(source, optimizer="ignore", **options)

    def resume(self, manager, **options):
        restored = self.adapter.resume(manager, self.model, self.optimizer, **options)
        return restored and self.adopt(restored)

    def adopt(self, restored):
        return restored

    def weights(self):
        return {layer: np.array(self.weight(layer)).tolist() for layer in self.layers}

    def moments(self):
        return {layer: np.array(self.moment(layer)).tolist() for layer in self.layers}

    def everything(self):
        return self.weights(), self.moments(), self.step()


class TorchRun(Run):
    name = "{}.weight"

    def build(self, order, rate):
        self.torch = torch = pytest.importorskip("torch")
        self.adapter = importlib.import_module("ckptfmt.torch")
        self.model = torch.nn.ModuleDict(
            {layer: torch.nn.Linear(2, 2, bias=False) for layer in self.layers}
        )
        for layer in self.layers:
            self.weight(layer).copy_(torch.tensor(matrix(self.rng)))
        self.optimizer = torch.optim.Adam([self.model[layer].weight for layer in order], rate)

    def update(self, gradients):
        for layer, gradient in gradients.items():
            self.model[layer].weight.grad = self.torch.tensor(gradient)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def weight(self, layer):
        return self.model[layer].weight.detach()

    def moment(self, layer):
        slots = self.optimizer.state.get(self.model[layer].weight, {})
        return slots.get("exp_avg", np.zeros((2, 2)))

    def step(self):
        return max((int(slots["step"]) for slots in self.optimizer.state.values()), default=0)

    def rate(self):
        return self.optimizer.param_groups[0]["lr"]


class KerasRun(Run):
    name = "{}/kernel"

    def build(self, order, rate):
        self.keras = keras = pytest.importorskip("keras")
        self.adapter = importlib.import_module("ckptfmt.keras")
        dense = [
            keras.layers.Dense(2, use_bias=False, kernel_initializer="zeros", name=layer)
            for layer in self.layers
        ]
        self.model = keras.Sequential([keras.Input((2,)), *dense])
        for layer in self.layers:
            self.weight(layer).assign(matrix(self.rng))
        self.order, self.optimizer = order, keras.optimizers.Adam(rate)
        self.optimizer.build([self.weight(layer) for layer in order])

    def update(self, gradients):
        as_tensor = self.keras.ops.convert_to_tensor
        self.optimizer.apply([as_tensor(gradients[layer]) for layer in self.order])

    def weight(self, layer):
        return self.model.get_layer(layer).kernel

    def moment(self, layer):
        return self.optimizer._momentums[self.order.index(layer)]

    def step(self):
        return int(self.optimizer.iterations)

    def rate(self):
        return float(self.optimizer.learning_rate)


class JaxRun(Run):
    name = "{}.kernel"
    is_in_place = False

    def build(self, order, rate):
        jax, self.optax = pytest.importorskip("jax"), pytest.importorskip("optax")
        self.adapter = importlib.import_module("ckptfmt.jax")
        self.model = {
            layer: {"kernel": jax.numpy.asarray(matrix(self.rng))} for layer in self.layers
        }
        self.adam = self.optax.inject_hyperparams(self.optax.adam)(rate)
        self.optimizer = self.adam.init(self.model)

    def update(self, gradients):
        tree = {layer: {"kernel": gradient} for layer, gradient in gradients.items()}
        updates, self.optimizer = self.adam.update(tree, self.optimizer)
        self.model = self.optax.apply_updates(self.model, updates)

    def adopt(self, restored):
        self.model, self.optimizer = restored.model, restored.optimizer
        return restored

    def weight(self, layer):
        return self.model[layer]["kernel"]

    def moment(self, layer):
        return self.optimizer.inner_state[0].mu[layer]["kernel"]

    def step(self):
        return int(self.optimizer.inner_state[0].count)

    def rate(self):
        return float(self.optimizer.hyperparams["learning_rate"])


RUNS = {"torch": TorchRun, "keras": KerasRun, "jax": JaxRun}


@pytest.fixture(
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in RUNS],
)
def new(request):
    """Builds a run of one of the frameworks."""
    return RUNS[request.param]


class Counter:
    """An object with a state. It takes a negative count before it rejects it."""

    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        if self.count < 0:
            raise ValueError("a count can't be negative")


def value_of(keyword, passed, restored, run):
    """Where a plain value is after a restore: JAX returns it, and the others refill it."""
    return passed if run.is_in_place else restored.state[keyword]


def with_binding(checkpoint, binding):
    """The checkpoint as from a file without parameter names."""
    optimizer = checkpoint.optimizers["main"]
    if binding == "unbound":
        positions = {name: f"#{index}" for index, name in enumerate(optimizer.parameters)}
        optimizer = rename_parameters(optimizer, positions)
    optimizers = {"main": replace(optimizer, binding=binding)}
    return ckptfmt.Checkpoint(
        weights=checkpoint.weights, optimizers=optimizers, step=checkpoint.step
    )


# Weights and optimizers


def test_a_restored_run_goes_on_as_the_saved_one(new, tmp_path):
    source, target = new(0, steps=3), new(1, steps=1, rate=0.25)
    restored = target.restore(
        source.save(tmp_path / "a.ckptfmt", epoch=2), hyperparameters="restore"
    )
    assert (restored.step, restored.epoch, target.rate()) == (3, 2, 0.5)
    for run in (source, target):
        run.update(dict.fromkeys(run.layers, np.ones((2, 2), "float32")))
    assert target.everything() == source.everything()


def test_capture_copies_what_save_writes(new):
    run = new(0, steps=1)
    captured, saved = run.capture(log=[1]), run.save(log=[1])
    run.update(dict.fromkeys(run.layers, np.ones((2, 2), "float32")))
    assert_same(captured, saved)


def test_slots_go_by_name_whatever_the_optimizers_order(new):
    source, target = new(0, steps=2), new(1, is_reversed=True)
    target.restore(source.save())
    assert target.everything() == source.everything()


def test_extra_tensors_are_refused_unless_ignored(new):
    source, target = new(0, ("a", "b", "c"), steps=1), new(1)
    with pytest.raises(RefusedError, match='extra="ignore"'):
        target.restore(source.save())
    report = target.restore(source.save(), extra="ignore").report
    assert new.name.format("c") in [item.name for item in report.ignored]
    assert target.weights().items() <= source.weights().items()
    assert target.moments().items() <= source.moments().items()


def test_missing_tensors_are_refused_unless_kept(new):
    source, target = new(0, steps=1), new(1, ("a", "b", "c"), steps=1)
    with pytest.raises(RefusedError, match='missing="keep"'):
        target.restore(source.save())
    kept = target.weights()["c"]
    report = target.restore(source.save(), missing="keep").report
    assert new.name.format("c") in [item.name for item in report.kept]
    assert target.weights() == {**source.weights(), "c": kept}


def test_an_ignored_optimizer_stays_as_it_is(new):
    source, target = new(0, steps=3), new(1, steps=1, rate=0.25)
    moments = target.moments()
    with pytest.warns(CheckpointWarning, match='old weights.*optimizer="fresh"'):
        target.restore(source.save(), optimizer="ignore")
    assert target.everything() == (source.weights(), moments, 1)
    assert target.rate() == 0.25


def test_a_fresh_optimizer_starts_anew(new):
    source, target = new(0, steps=3), new(1, steps=1, rate=0.25)
    # An optax state doesn't tell its algorithm, and so not what its slots start as.
    options = {"assume": {"algorithm": "adam"}} if new is JaxRun else {}
    target.restore(source.save(), optimizer="fresh", **options)
    assert target.everything() == (source.weights(), new(2).moments(), 0)
    assert target.rate() == 0.25


def test_hyperparameters_can_be_kept(new):
    source, target = new(0, steps=2), new(1, rate=0.25)
    target.restore(source.save(), hyperparameters="keep")
    assert (target.everything(), target.rate()) == (source.everything(), 0.25)


@pytest.mark.parametrize("means", ["rules", "map"])
def test_slots_follow_a_renamed_weight(new, means):
    source, target = new(0, ("a", "old"), steps=2), new(1)
    old_name, new_name = new.name.format("old"), new.name.format("b")
    options = {"rules": [Move(old_name, new_name)], "map": {old_name: new_name}}
    target.restore(source.save(), **{means: options[means]})
    assert target.weights()["b"] == source.weights()["old"]
    assert target.moments()["b"] == source.moments()["old"]


# Refusals


@pytest.mark.parametrize("fault", ["extra", "missing", "damage", "object", "unsaved object"])
def test_a_refusal_changes_nothing_and_names_no_flag(new, fault):
    layers = {"extra": ("a", "b", "c"), "missing": ("a",)}.get(fault, ("a", "b"))
    source, target = new(0, layers, steps=2), new(1, steps=1, rate=0.25)
    saved = {"first": Counter(5), "second": Counter(-1 if fault == "object" else 6)}
    if fault == "unsaved object":
        del saved["second"]
    data = bytearray(source.save(**saved).getvalue())
    if fault == "damage":
        data[data.index(np.array(source.moment("b")).tobytes())] ^= 1
    first, second = Counter(1), Counter(2)
    random.random()
    before = target.everything(), random.getstate()
    with pytest.raises(ckptfmt.CheckpointError) as refusal:
        target.restore(io.BytesIO(data), first=first, second=second)
    assert (target.everything(), random.getstate()) == before
    assert (first.count, second.count, target.rate()) == (1, 2, 0.25)
    assert "--" not in str(refusal.value)


@pytest.mark.parametrize("option", ["optimizer", "extra", "missing", "hyperparameters"])
def test_an_unknown_policy_is_an_error(new, option):
    with pytest.raises(UsageError, match=f"{option}.*'sometimes'"):
        new(1).restore(new(0).save(), **{option: "sometimes"})


def interrupt_at(call, work):
    """Press Ctrl-C as `work` makes its nth call within ckptfmt. Returns how many it made."""
    package, calls = os.path.dirname(ckptfmt.__file__), 0

    def count(frame, event, _):
        nonlocal calls
        if event == "call" and frame.f_code.co_filename.startswith(package):
            calls += 1
            # What a generator raises as it is collected is only printed.
            if calls >= call and frame.f_code.co_name != "<genexpr>":
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, handler)
    return calls


def test_ctrl_c_leaves_everything_old_or_everything_new(new):
    target, counter, sampler = new(1, steps=1), Counter(1), random.Random(1)
    old_run = target.capture(counter=counter, sampler=sampler)
    new_run = new(0, steps=2).save(counter=Counter(2), sampler=random.Random(2))

    def restore(source=new_run):
        target.restore(source, counter=counter, sampler=sampler)

    def state():
        return target.is_in_place and target.everything(), counter.count, sampler.getstate()

    states = {"old": state()}
    restore()
    states["new"] = state()
    restore(old_run)
    calls, outcomes = interrupt_at(float("inf"), restore), set()
    # The writing is at the end, so the presses come closer together there.
    for call in sorted({calls - int(distance) for distance in np.geomspace(1, calls - 1, 60)}):
        restore(old_run)
        try:
            interrupt_at(call, restore)
        except KeyboardInterrupt:
            matching = [name for name in states if states[name] == state()]
            assert matching, f"a mixture after call {call} of {calls}"
            outcomes.update(matching)
    assert outcomes == {"old", "new"}


# What is passed by keyword


def test_plain_values_that_are_not_passed_are_returned(new):
    restored = new(1).restore(new(0).save(best=0.5, log={"loss": [1.0, 2.0]}))
    assert restored.state == {"best": 0.5, "log": {"loss": [1.0, 2.0]}}


def test_two_keys_that_share_one_list_each_get_their_own_value(new):
    saved, target = new(0).save(history={"train": [1.0], "val": [2.0]}), new(1)
    shared = []
    history = {"train": shared, "val": shared}
    restored = target.restore(saved, history=history)
    assert value_of("history", history, restored, target) == {"train": [1.0], "val": [2.0]}


def test_two_keys_that_share_one_array_each_get_their_own_value(new):
    saved, target = new(0).save(sums={"train": np.ones(2), "val": np.full(2, 2.0)}), new(1)
    sums = dict.fromkeys(["train", "val"], np.zeros(2))
    sums = value_of("sums", sums, target.restore(saved, sums=sums), target)
    assert (sums["train"].tolist(), sums["val"].tolist()) == ([1, 1], [2, 2])


def test_a_deque_is_refilled_in_place(new):
    recent = deque([9], maxlen=3)
    new(1).restore(new(0).save(recent=deque([1, 2], maxlen=3)), recent=recent)
    assert (list(recent), recent.maxlen) == ([1, 2], 3)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_dict_of_generators_is_restored_in_place(new, make):
    source, target = {"train": make(1), "val": make(2)}, {"train": make(3), "val": make(4)}
    generators = list(target.values())
    new(1).restore(new(0).save(samplers=source), samplers=target)
    assert [g.random() for g in generators] == [g.random() for g in source.values()]


def test_an_object_with_a_state_dict_is_restored_in_place(new):
    counter, listed = Counter(0), [Counter(0)]
    saved = new(0).save(counter=Counter(1), listed=[Counter(2)])
    assert new(1).restore(saved, counter=counter, listed=listed).state == {}
    assert (counter.count, listed[0].count) == (1, 2)


@pytest.mark.parametrize("value", [np.random.default_rng(0), Counter(1)], ids=["rng", "object"])
def test_a_saved_object_that_is_not_passed_is_warned_of(new, value):
    saved = new(0).save(sampler=value)
    with pytest.warns(CheckpointWarning, match="'sampler'.*not passed"):
        new(1).restore(saved)
    new(1).take_weights(saved)  # That is no resume.


def test_an_object_that_was_not_saved_is_missing(new):
    saved, counter = new(0).save(), Counter(1)
    with pytest.raises(RefusedError, match="state/counter"):
        new(1).restore(saved, counter=counter)
    report = new(1).restore(saved, counter=counter, missing="keep").report
    assert ([item.name for item in report.kept], counter.count) == (["state/counter"], 1)


@pytest.mark.parametrize(
    ("keyword", "option"), [("setp", "step"), ("max_shard_sise", "max_shard_size")]
)
def test_a_near_miss_of_an_option_is_warned_of(new, keyword, option):
    with pytest.warns(CheckpointWarning, match=f"{keyword}.*{option}"):
        new(0).save(**{keyword: 5})


def test_ordinary_keywords_are_no_near_misses(new):
    values = dict.fromkeys(["loss", "best", "seed", "stats", "config", "global_step"], 1)
    assert new(1).restore(new(0).save(**values)).state == values


# The global generators


def draws():
    return random.random(), np.random.random()


def test_the_global_generators_are_restored_only_for_a_resume(new):
    saved, target = new(0).save(), new(1)
    expected = draws()
    target.take_weights(saved)
    assert draws() != expected
    target.restore(saved, global_rng=False)
    assert draws() != expected
    target.restore(saved)
    assert draws() == expected
    target.take_weights(saved, global_rng=True)
    assert draws() == expected


def test_a_file_without_random_state_is_noted(new):
    def is_noted(restored):
        return any("no random state" in note for note in restored.report.notes)

    assert is_noted(new(1).restore(new(0).save(global_rng=False)))
    assert not is_noted(new(1).restore(new(0).save()))


# Slots without names


@pytest.mark.parametrize("is_file", [True, False], ids=["file", "Checkpoint"])
def test_an_assumed_order_describes_the_source(new, is_file, tmp_path):
    source, target = new(0, steps=2, is_reversed=True), new(1)
    order = source.capture().optimizers["main"].parameters
    unbound = with_binding(source.capture(), "unbound")
    if is_file:
        ckptfmt.save(unbound, tmp_path / "a.ckptfmt")
        unbound = tmp_path / "a.ckptfmt"
    with pytest.raises(RefusedError):
        target.restore(unbound)
    target.restore(unbound, assume={"order": order})
    assert target.everything() == source.everything()


@pytest.mark.parametrize("method", ["save", "capture"])
def test_an_assumption_that_is_not_used_is_an_error(new, method):
    with pytest.raises(UsageError, match="'colour'") as error:
        new(1).restore(getattr(new(0), method)(), assume={"colour": "red"})
    assert "--" not in str(error.value)


def test_an_inferred_binding_serves_where_the_orders_agree(new):
    source, target = new(0, steps=2), new(1)
    target.restore(with_binding(source.capture(), "inferred"))
    assert target.everything() == source.everything()


# An optax state has its slots under the parameters' own paths, and so no order.
@pytest.mark.parametrize("new", ["torch", "keras"], indirect=True)
def test_an_inferred_binding_is_refused_where_the_live_order_is_another(new):
    source, target = new(0, steps=2), new(1, steps=1, is_reversed=True)
    before = target.everything()
    with pytest.raises(RefusedError, match="order"):
        target.restore(with_binding(source.capture(), "inferred"))
    assert target.everything() == before


def test_an_inferred_binding_is_never_relabelled_as_recorded(new, tmp_path):
    source, output = tmp_path / "source.ckptfmt", tmp_path / "output.ckptfmt"
    ckptfmt.save(with_binding(new(0, steps=2).capture(), "inferred"), source)
    ckptfmt.reset(new(1, steps=1).save(tmp_path / "target.ckptfmt"), source, output)
    with ckptfmt.load(output) as checkpoint:
        assert checkpoint.optimizers["main"].binding == "inferred"


# With a Manager


def test_a_manager_gives_its_last_save_or_the_step_that_is_asked_for(new, tmp_path):
    source, target, states = new(0), new(1), {}
    with Manager(tmp_path) as manager:
        for step in (1, 2):
            source.update(dict.fromkeys(source.layers, matrix(source.rng)))
            source.save(manager)
            states[step] = source.everything()
        assert (target.restore(manager).step, target.everything()) == (2, states[2])
        assert (target.restore(manager, step=1).step, target.everything()) == (1, states[1])
        with pytest.raises(ckptfmt.CheckpointError, match="7"):
            target.restore(manager, step=7)


def test_resume_restores_if_there_is_anything_to_restore(new, tmp_path):
    source, target, counter = new(0, steps=2), new(1), Counter(0)
    before = target.everything()
    with Manager(tmp_path) as manager:
        assert target.resume(manager, counter=counter) is None
        assert target.everything() == before
        source.save(manager, counter=Counter(3))
    with Manager(tmp_path) as manager:
        assert target.resume(manager, counter=counter).step == 2
    assert (target.everything(), counter.count) == (source.everything(), 3)
