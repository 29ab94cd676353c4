"""Looking patterns up by their terms finds just what trying each on every name does."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ckptfmt import Checkpoint, Group, Optimizer
from ckptfmt._rules.engine import apply
from ckptfmt._rules.name_index import NameIndex
from ckptfmt._rules.patterns import Pattern, Patterns
from ckptfmt.rules import Drop, Move, Rules

PARTS = ["a", "b", "1", "2", ".", ".", "_", "é"]
NAMES = st.lists(st.lists(st.sampled_from([*PARTS, "*"]), max_size=5).map("".join), max_size=60)
TEXTS = st.lists(st.sampled_from([*PARTS, "*", "*", "{x}", "\\*"]), max_size=4).map("".join)


@given(NAMES, NAMES, st.lists(TEXTS, min_size=20, max_size=40))
def test_an_index_matches_as_a_scan_does_while_names_come_and_go(first, later, texts):
    index, names = NameIndex(first), dict.fromkeys(first)
    for text in texts:
        pattern = Pattern(text)
        assert list(index.matches(pattern).items()) == list(pattern.matches(names).items())
        if later and (name := later.pop()) in names:
            index.remove(name)
            del names[name]
        elif later:
            index.add(name)
            names[name] = None


@given(NAMES, st.lists(TEXTS, max_size=8))
def test_a_name_is_in_patterns_if_any_matches(names, texts):
    patterns = Patterns(texts)
    for name in names:
        assert (name in patterns) == any(one.match(name) is not None for one in patterns.all)


def test_many_patterns_are_each_tried_on_their_own_names_only(monkeypatch):
    stems = [f"layers.{layer}.experts.{expert}." for layer in range(30) for expert in range(30)]
    index, patterns = NameIndex(f"{stem}w" for stem in stems), Patterns(f"{s}*" for s in stems)
    tried, match = [], Pattern.match
    monkeypatch.setattr(
        Pattern, "match", lambda self, name: tried.append(name) or match(self, name)
    )
    for stem, pattern in zip(stems, patterns.all, strict=True):
        assert list(index.matches(pattern)) == [f"{stem}w"]
        assert f"{stem}w" in patterns
    assert len(tried) < 20 * len(stems)


def test_many_rules_on_slots_each_try_their_own_only(monkeypatch):
    names = [f"layers.{layer}.experts.{expert}" for layer in range(30) for expert in range(30)]
    slots = {name: {"m": np.zeros(1), "v": np.ones(1)} for name in names}
    optimizers = {"o": Optimizer(groups=[Group(names)], slots=slots)}
    checkpoint = Checkpoint(weights={name: np.ones(1) for name in names}, optimizers=optimizers)
    rules = []
    for name in names:
        rules += [
            Drop(f"optimizers/*/{name}/m"),
            Move(name, f"new.{name}"),
            Move(f"optimizers/o/*{name}/*", f"optimizers/o/*{name}/old_*"),
        ]
    tried, match = [], Pattern.match
    monkeypatch.setattr(
        Pattern, "match", lambda self, name: tried.append(name) or match(self, name)
    )
    result = apply(checkpoint, Rules(rules)).checkpoint.optimizers["o"].slots
    assert {name: list(own) for name, own in result.items()} == {
        f"new.{name}": ["old_v"] for name in names
    }
    assert len(tried) < 100 * len(rules)
