"""Fills in the tables of algorithms in the spec and the manual: python -m spec.tables."""

import re
from itertools import permutations
from pathlib import Path

from ckptfmt import Optimizer
from ckptfmt._optimizers import update_rule
from ckptfmt._optimizers.adaptation import adapt
from ckptfmt._optimizers.table import ALGORITHMS, FAMILIES, FRAMEWORKS

ROOT = Path(__file__).parents[1]

# A row of the matrix → the algorithm, and the settings that set it apart.
VARIANTS = {
    "SGD with momentum, Nesterov or dampening": ("sgd", {"momentum": 0.9}),
    "the same, with weight decay": ("sgd", {"momentum": 0.9, "weight_decay": 0.1}),
    "Adam": ("adam", {}),
    "Adam with weight decay": ("adam", {"weight_decay": 0.1}),
    "AdamW": ("adamw", {"weight_decay": 0.1}),
    "AMSGrad": ("adam", {"amsgrad": True}),
    "AMSGrad, `bias_correction_nu=False` in optax": (
        "adam",
        {"amsgrad": True, "bias_correction_nu": False},
    ),
    "Adamax": ("adamax", {}),
    "RMSprop, centered or not": ("rmsprop", {}),
    "the same, with momentum": ("rmsprop", {"momentum": 0.9}),
    "Adagrad": ("adagrad", {}),
    "Adadelta": ("adadelta", {}),
    "Lion": ("lion", {}),
}


def verdict(algorithm: str, settings: dict, source: str, target: str) -> str:
    if not {source, target} <= ALGORITHMS[FAMILIES[algorithm]].keys():
        return "-"
    roles = {"max": "max_second_moment"} if settings.get("amsgrad") else {}
    optimizer = Optimizer(algorithm=algorithm, variant={"framework": source}, roles=roles)
    try:
        rule = update_rule.read(optimizer, {"lr": 1, "learning_rate": 1, **settings})
        adapted = adapt(rule, target, algorithm, settings)
    except update_rule.Impossible:
        return "no"
    is_constant = any("constant" in condition for condition in adapted.conditions)
    return ("exact" if adapted.is_exact else "approx.") + "¹" * is_constant


def matrix() -> list[list[str]]:
    pairs = list(permutations(FRAMEWORKS, 2))
    rows = [
        [name, *(verdict(*variant, *pair) for pair in pairs)] for name, variant in VARIANTS.items()
    ]
    return [["", *(f"{source} → {target}" for source, target in pairs)], *rows]


def forms() -> list[list[str]]:
    rows = [["Algorithm", "Framework", "Slots, by role", "ε is", "Weight decay", "Momentum holds"]]
    for algorithm, own in ALGORITHMS.items():
        for framework, form in own.items():
            slots = ", ".join(f"{role} `{name}`" for role, name in form.slots.items())
            holds = {0: "b", 1: "ηb", -1: "-ηb"}[form.rate_in_momentum] * (
                "momentum" in form.settings
            )
            rows.append(
                [
                    f"`{algorithm}`",
                    framework,
                    slots,
                    form.epsilon or "",
                    form.decay or "a link",
                    holds,
                ]
            )
    return rows


def pages() -> dict[Path, str]:
    """Each page, with its table between the marks made anew."""
    made = {}
    for name, (heading, *rows) in {
        "spec/algorithms.md": forms(),
        "docs/reference/optimizers.md": matrix(),
    }.items():
        lines = [f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows)]
        table = "\n".join(["<!-- generated -->", *lines, "<!-- end -->"])
        made[ROOT / name] = re.sub(
            r"(?s)<!-- generated -->.*<!-- end -->", table, (ROOT / name).read_text("utf-8")
        )
    return made


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
