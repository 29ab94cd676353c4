"""Trials of a refresh: export a random model, optimize, match, train, reset, and run the result.

`python -m tests.match.graph.trials FOLDER COUNT` runs that many and prints an account. The exports
stay in the folder, so that a second run only matches and resets. Seeds 2n and 2n + 1 are one
model, trained and untrained.
"""

import json
import sys
import warnings
from collections import Counter, defaultdict
from itertools import count, islice, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch

import ckptfmt
from tests.match.graph import excuses, random_models

EXPORTERS = ("legacy", "dynamo")
OPTIMIZERS = ("plain", "ort-basic", "ort-extended", "onnxslim", "onnxsim")
_LEVELS = onnxruntime.GraphOptimizationLevel


class Trial(NamedTuple):
    """How one graph fared: "refreshed", "refused" or "wrong".

    Attributes:
        excuse: for a refusal, what a tool did that allows it; None if nothing does.
        is_settled: whether the reset that was refused goes through with a check.
    """

    graph: Path
    result: str
    reason: str
    excuse: str | None
    is_settled: bool


def run(graph, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = _LEVELS.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(graph, options).run(None, {"x": x})[0]


def agrees(actual, expected):
    return np.abs(actual - expected).max() <= 1e-3 * np.abs(expected).max()


def optimize(graph, optimizer, destination):
    if optimizer.startswith("ort"):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(_LEVELS, f"ORT_ENABLE_{optimizer[4:].upper()}")
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.optimized_model_filepath = str(destination)
        onnxruntime.InferenceSession(onnx.load(graph).SerializeToString(), options)
    elif optimizer == "onnxslim":
        import onnxslim

        onnx.save(onnxslim.slim(onnx.load(graph)), destination)
    elif optimizer == "onnxsim":
        import onnxsim

        onnx.save(onnxsim.simplify(onnx.load(graph))[0], destination)


def prepare(folder, seed):
    """Write a model's graphs, its checkpoints before and after training, and its new outputs."""
    torch.manual_seed(seed // 2)
    builder, is_trained = random_models.Builder(seed // 2), seed % 2 == 0
    model = builder.model().eval()
    x = torch.randn(random_models.BATCH, random_models.WIDTH, *[random_models.SIDE] * 2)
    if is_trained:
        random_models.train(model)
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), folder / "old.pt")
    old_outputs, graphs = model(x).detach().numpy(), []
    for exporter, optimizer in product(EXPORTERS, OPTIMIZERS):
        plain, graph = (folder / f"{exporter}-{name}.onnx" for name in ("plain", optimizer))
        try:
            if optimizer == "plain":
                options = {"dynamo": exporter == "dynamo", "external_data": False, "verbose": False}
                torch.onnx.export(model, (x,), plain, input_names=["x"], **options)
            optimize(plain, optimizer, graph)
            if agrees(run(graph, x.numpy()), old_outputs):
                graphs.append(graph.name)
        except Exception as error:  # A tool's failure is no trial of ours.
            print(f"{graph} could not be made: {type(error).__name__}", file=sys.stderr)
    random_models.train(model)
    torch.save(model.state_dict(), folder / "new.pt")
    np.savez(folder / "check.npz", x=x.numpy(), y=model(x).detach().numpy())
    (folder / "facts.json").write_text(json.dumps({"parts": builder.parts, "graphs": graphs}))


def refresh(graph, source, x, expected, **options):
    """Reset a graph and run it. Return the result, and the reason for a refusal."""
    new = graph.with_name("new.onnx")
    try:
        ckptfmt.reset(graph, source, new, fsync=False, **options)
    except ckptfmt.RefusedError as error:
        return "refused", str(error)
    return "refreshed" if agrees(run(new, x), expected) else "wrong", ""


def later_model(folder):
    model = random_models.Builder(int(folder.name) // 2).model().eval()
    model.load_state_dict(torch.load(folder / "new.pt"))
    return model


def trained_but_for(pinned, folder, x):
    """Write a checkpoint in which all but some weights have changed, and return its outputs."""
    model, old = later_model(folder), torch.load(folder / "old.pt")
    model.load_state_dict({name: old[name] for name in pinned}, strict=False)
    torch.save(model.state_dict(), folder / "partly.pt")
    return model(torch.from_numpy(x)).detach().numpy()


def excuse_for(graph):
    number = int(graph.parent.name) // 2
    trained, untrained = (graph.parent.with_name(str(2 * number + odd)) for odd in (0, 1))
    model = random_models.Builder(number).model().eval()
    model.load_state_dict(torch.load(trained / "old.pt"))
    return excuses.excuse(graph, trained, untrained, model)


def attempt(graph):
    folder = graph.parent
    rules, check = folder / "rules.toml", np.load(folder / "check.npz")
    x, y = check["x"], check["y"]
    report = ckptfmt.match(graph, folder / "old.pt", rules)
    result, reason = refresh(graph, folder / "new.pt", x, y, rules=rules)
    checked = None
    # A refusal must not hide a wrong rule, and no option may get a wrong graph without rules.
    if result == "refused" and not report.unmatched:
        partly = trained_but_for(report.rules.unchanged, folder, x)
        if refresh(graph, folder / "partly.pt", x, partly, rules=rules)[0] == "wrong":
            result, reason = "wrong", "with the pinned weights left alone"
        # Nor may a check that passes for other inputs.
        other = (later_model(folder), torch.from_numpy(x).roll(1))
        checked = refresh(graph, folder / "new.pt", x, y, rules=rules, check=other)[0]
        if checked == "wrong":
            result, reason = "wrong", "with a check"
    if refresh(graph, folder / "new.pt", x, y, extra="ignore", missing="keep")[0] == "wrong":
        result, reason = "wrong", "without rules"
    excuse = excuse_for(graph) if result == "refused" else None
    return Trial(graph, result, reason, excuse, is_settled=checked == "refreshed")


def trials(root, numbers):
    """Yield the trials of these models. One export serves all the optimizers."""
    for number in numbers:
        folders = [root / str(2 * number + odd) for odd in (0, 1)]
        for folder in folders:
            if not (folder / "facts.json").exists():
                with warnings.catch_warnings(action="ignore"):
                    prepare(folder, int(folder.name))
        made = [json.loads((folder / "facts.json").read_text())["graphs"] for folder in folders]
        # A refusal is judged by both graphs, so a tool that spoilt one is left out.
        for folder, name in product(folders, sorted(set(made[0]) & set(made[1]))):
            yield attempt(folder / name)


def main(root, total):
    tallies = defaultdict(Counter)
    for trial in islice(trials(Path(root), count()), int(total)):
        state = "untrained" if int(trial.graph.parent.name) % 2 else "trained"
        form = "as exported" if "plain" in trial.graph.name else "optimized"
        outcome = f"refused, since a tool {trial.excuse}" if trial.excuse else trial.result
        if trial.is_settled:
            outcome += ", but not with a check"
        tallies[f"{state}, {form}"][outcome] += 1
        tallies["all"][outcome] += 1
        if outcome in ("wrong", "refused"):
            print(outcome, trial.graph, trial.reason, flush=True)
    for group, tally in sorted(tallies.items()):
        print(f"{group}: {tally['refreshed'] / tally.total():.0%} refreshed of {dict(tally)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
