"""The generator of the tables of algorithms in the spec and the manual: python -m spec.tables."""

import re
from itertools import permutations
from pathlib import Path

from ckptfmt import Optimizer
from ckptfmt._frameworks.algorithms import ALGORITHMS, algorithm_named
from ckptfmt._frameworks.forms import Impossible
from ckptfmt._frameworks.registry import FRAMEWORKS
from ckptfmt._optimizers.adaptation import adapt
from ckptfmt._optimizers.update_rule import Implementation

ROOT = Path(__file__).parents[1]

_HANDED_OVER = {name: entry for name, entry in ALGORITHMS.items() if entry.update_formula}
_MOMENTUM_HOLDS = {0: "b", 1: "ηb", -1: "-ηb"}


def formulas() -> list[list[str]]:
    """Return the spec's table of what each algorithm computes."""
    rows = [["Algorithm", "Slots", "Then w decreases by"]]
    for name, algorithm in _HANDED_OVER.items():
        texts = algorithm.slot_formulas, algorithm.update_formula
        rows.append([f"`{name}`", *(text.replace(" - ", " \N{MINUS SIGN} ") for text in texts)])
    return rows


def forms() -> list[list[str]]:
    """Return the spec's table of how each framework has each algorithm, under each name."""
    rows = [["Algorithm", "Framework", "Slots, by role", "ε is", "Weight decay", "Momentum holds"]]
    for main_name, algorithm in _HANDED_OVER.items():
        for name in (main_name, *algorithm.other_names):
            for framework in FRAMEWORKS.values():
                if name in framework.forms:
                    rows.append([f"`{name}`", framework.name, *_cells(framework.forms[name])])
    return rows


def _cells(form) -> list[str]:
    decay = "a link" if form.decay is None else form.decay
    if form.decoupling_switch:
        decay += f", or decoupled by `{form.decoupling_switch}`"
    return [
        ", ".join(f"{role} `{slot}`" for role, slot in form.slots.items()),
        "" if form.epsilon is None else form.epsilon,
        decay,
        _MOMENTUM_HOLDS[form.rate_in_momentum] if "momentum" in form.settings else "",
    ]


def matrix() -> list[list[str]]:
    """Return the manual's table of verdicts."""
    pairs = list(permutations(FRAMEWORKS, 2))
    rows = [["", *(f"{source} → {target}" for source, target in pairs)]]
    for name, algorithm in _HANDED_OVER.items():
        for title, example in algorithm.examples.items():
            rows.append([title, *(_verdict({"algorithm": name, **example}, *p) for p in pairs)])
    return rows


def _verdict(example: dict, source_name: str, target_name: str) -> str:
    source, target = _optimizer(example, source_name), _optimizer(example, target_name)
    if source is None or target is None:
        return "-"
    source_kind, target_kind = Implementation.of(source), Implementation.of(target)
    try:
        rule = source_kind.read(source, {source_kind.framework.rate_key: 1, **example})
        adapted = adapt(rule, source_kind, target_kind, example, example.get("step", 10))
    except Impossible:
        return "no"
    word = "exact" if adapted.is_exact else "approx."
    needs_constant_rate = bool(rule.rate_in_momentum) != bool(adapted.rule.rate_in_momentum)
    return f"{word}¹" if needs_constant_rate and rule.setting("momentum") else word


def _optimizer(example: dict, framework: str) -> Optimizer | None:
    """Return a framework's optimizer for an example, if it has one."""
    name = example["algorithm"]
    if name not in FRAMEWORKS[framework].forms:
        return None
    switches = algorithm_named(name).switches
    roles = {switch: role for role, switch in switches.items() if example.get(switch)}
    return Optimizer(algorithm=name, variant={"framework": framework}, roles=roles)


def pages() -> dict[Path, str]:
    """Return each page, with the tables between its marks made anew."""
    tables = {
        ROOT / "spec/algorithms.md": [formulas(), forms()],
        ROOT / "docs/reference/optimizers.md": [matrix()],
    }
    return {path: _filled(path.read_text("utf-8"), tables[path]) for path in tables}


def _filled(page: str, tables: list[list[list[str]]]) -> str:
    start, *texts_after = re.split(r"(?s)<!-- generated -->.*?<!-- end -->", page)
    parts = [start]
    for (heading, *rows), text_after in zip(tables, texts_after, strict=True):
        lines = [f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows)]
        parts += ["\n".join(["<!-- generated -->", *lines, "<!-- end -->"]), text_after]
    return "".join(parts)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
