"""Trains with whichever snnlab is on the path: straight through, and by way of ckptfmt."""

import dataclasses
import sys
from importlib.metadata import version
from pathlib import Path

import torch
from snnlab import lang

import ckptfmt

IS_OLD = version("snnlab") == "0.1.1"
if IS_OLD:
    from snnlab.lang import readouts, training
    from snnlab.sim import execution as sim
    from snnlab.sim.execution import load_training_checkpoint, save_training_checkpoint
else:
    from snnlab import sim
    from snnlab.sim.training.checkpoints import load_training_checkpoint, save_training_checkpoint

    readouts = training = lang


def bundle():
    net = lang.Network("two_readouts")
    events = net.input("events", shape=("time", "batch", 6), signal_type="spikes", unit="spike")
    counts = readouts.SpikeCount(source=events, classes=3, name="counts")
    voltage = readouts.MeanVoltage(source=events, classes=3, name="voltage")
    net.output("by_count", counts)
    net.output("by_voltage", voltage)
    recipe = lang.TrainSpec(
        objectives=[training.CrossEntropy(prediction=p, target="label") for p in (counts, voltage)],
        parameter_groups=[
            training.ParameterGroup([row["id"] for row in net.parameters], name="all", lr=0.05)
        ],
        optimizer=training.AdamW(weight_decay=0.01),
    )
    return lang.compile(net, training=recipe)


def train(updates, folder, resume=None):
    """Shuffled epochs of three batches, so that update 2 is in the middle of one."""
    generator = torch.Generator().manual_seed(1)
    spikes = (torch.rand(5, 6, 6, generator=generator) < 0.4).float()
    built = bundle()
    common = {
        "graph": built.graph,
        "training": built.training,
        "input_bindings": [sim.DenseArrayBinding("events", spikes)],
        "targets": {"label": torch.arange(6) % 3},
        "seed": 7,
        "device": "cpu",
        "checkpoint": resume,
    }
    options = {"updates": updates, "epochs": 2, "batch_size": 2, "shuffle": True}
    options["save_final_checkpoint"] = folder
    if IS_OLD:
        result = sim.train(sim.ExecutionSpec("train", "graph", options=options, **common))
    else:
        result = sim.train(
            metrics=sim.TrainingMetrics(update_history=True),
            performance=sim.Performance(compile_mode=None),
            checkpoint_selection=sim.CheckpointSelection.legacy_training_batch_loss(),
            **common,
            **options,
        )
    return {
        "parameters": {name: value.detach() for name, value in result.parameters.items()},
        "optimizer": result.optimizer_state,
        "losses": {row["update"]: row["loss"] for row in result.metrics["updates"]},
    }


def unusual(checkpoint):
    """What a CPU run with AdamW doesn't produce."""
    large = torch.randn(1200, 1000, generator=torch.Generator().manual_seed(2)).round()
    parameters = {"größe": large, "empty": torch.ones(0, 3), "mask": torch.eye(2).bool()}
    if not IS_OLD:
        parameters["half"] = torch.arange(3).bfloat16()
        checkpoint = dataclasses.replace(checkpoint, observation_state={"é": [1, 1.0, 1e-7]})
    return dataclasses.replace(
        checkpoint,
        parameters=parameters,
        optimizer_state={"mask": {"trace": torch.ones(2), "step": 2, "rate": 1.0}, "empty": {}},
        selected_loss=float("inf"),
        rng_backend="cuda",
        accelerator_rng_states={"cuda:0": torch.arange(16).byte()},
    )


def main(folder):
    report = {"straight": train(4, folder / "straight"), "first": train(2, folder / "half")}
    ckptfmt.convert(folder / "half", folder / "half.ckptfmt", fsync=False)
    ckptfmt.convert(folder / "half.ckptfmt", folder / "back", format="snnlab", fsync=False)
    report["second"] = train(2, folder / "resumed", folder / "back")
    half = load_training_checkpoint(folder / "half")
    report["rng"] = half.rng_state, load_training_checkpoint(folder / "back").rng_state
    save_training_checkpoint(folder / "unusual", unusual(half))

    ckptfmt.reset(folder / "half", folder / "straight", folder / "reset", fsync=False)
    report["reset"] = load_training_checkpoint(folder / "reset").parameters
    torch.save(report, folder / "report.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
