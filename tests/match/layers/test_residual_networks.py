"""Random residual networks, whose two sides make and name their layers in different ways."""

import os
import random
from collections import Counter

import numpy as np

import ckptfmt
from ckptfmt import Checkpoint

TRIALS = int(os.environ.get("CKPTFMT_TRIALS", "40"))


def random_blocks(rng):
    """Each block is its branches, and each of those a list of (tag, inputs, outputs, window)."""
    blocks, width = [], 2
    for _ in range(rng.randint(1, 4)):
        inner, outputs = rng.choice([2, 4]), rng.choice([width, 6, 8])
        main = [("1", width, outputs, 3), ("2", outputs, outputs, 3)]
        if rng.random() < 0.5:
            main = [("1", width, inner, 1), ("2", inner, inner, 3), ("3", inner, outputs, 1)]
        blocks.append([main] if outputs == width else [main, [("_skip", width, outputs, 1)]])
        width = outputs
    return blocks


def side(blocks, rng, is_torch):
    """Return weights in which each layer is filled with a number that both sides give it."""
    style = rng.choice(["tags", "modules", "norms last"] if is_torch else ["tags", "linen", "flat"])
    direction, weights, counts = rng.choice([1, -1]), {}, Counter()
    for number, branches in enumerate(blocks):
        units = [unit for branch in branches[::direction] for unit in branch]
        layers = [(unit, kind) for unit in units for kind in ("Conv", "BatchNorm")]
        if style == "norms last":
            layers.sort(key=lambda layer: layer[1] != "Conv")
        for (tag, inputs, outputs, window), kind in layers:
            scope = f"Block_{number}." if style == "linen" else ""
            short = "conv" if kind == "Conv" else "bn"
            name = {"linen": f"{scope}{kind}_{counts[scope, kind]}"}
            name |= {"flat": name["linen"], "modules": f"h.{number}.unit{tag}.{short}"}
            name = name.get(style, f"{'h' if is_torch else 'layers'}.{number}.{short}{tag}")
            counts[scope, kind] += 1
            if kind == "BatchNorm":
                part, shape = "scale", (outputs,)
            else:
                part, shape = "kernel", (window, window, inputs, outputs)
            mark = 10 * number + (int(tag) if tag.isdecimal() else 0)
            weights[f"{name}.{'weight' if is_torch else part}"] = np.full(
                shape[::-1] if is_torch else shape, mark, "f4"
            )
    return dict(sorted(weights.items())) if rng.random() < 0.3 else weights


def test_no_layer_is_paired_wrongly(tmp_path):
    complete = 0
    for seed in range(TRIALS):
        rng = random.Random(seed)
        blocks = random_blocks(rng)
        target, source = side(blocks, rng, False), side(blocks, rng, True)
        ckptfmt.save(Checkpoint(weights=target), tmp_path / "target.ckptfmt", fsync=False)
        report = ckptfmt.match(tmp_path / "target.ckptfmt", source, assume={"flipped": "none"})
        for matched in report.matched:
            made_from = source[matched.sources[0]]
            assert target[matched.target].flat[0] == made_from.flat[0], (seed, matched)
        complete += not report.unmatched
    print(f"{complete} of {TRIALS} needed no answer")
    assert complete > TRIALS / 2
