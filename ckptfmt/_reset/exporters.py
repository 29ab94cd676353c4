"""The functions of `ckptfmt.onnx`."""

from dataclasses import replace
from typing import Any

from onnx import TensorProto

from ckptfmt._files import io
from ckptfmt._files.in_memory import as_source, parsed_graph
from ckptfmt._model.errors import UsageError
from ckptfmt._reset import samples
from ckptfmt._storage.files import Location, path_of
from ckptfmt.converters.onnx import in_memory


def initializers(checkpoint: Any, *, accumulators: bool = False) -> list[TensorProto]:
    """Return a checkpoint's weights as TensorProtos, for an exporter's own graph.

    Args:
        checkpoint: a path, a `Checkpoint`, a torch or Keras model, or a state dict. A tied weight
            comes under each of its names.
        accumulators: whether the optimizers' tensors follow under their flat names, and then the
            step.
    """
    with io.opened(as_source(checkpoint)) as read:
        return in_memory.initializers(read.checkpoint, accumulators=accumulators)


def save_check(
    destination: Location, graph: Any, model: Any, inputs: Any, *, tolerance: float | None = None
) -> None:
    """Run a model, and write its inputs and outputs as the .npz file that checks a reset.

    Args:
        graph: the graph that is to be reset, as a path or in memory. It gives the names.
        model: a torch module, a Keras model or any function, with the new weights.
        inputs: an array, a tuple of them, or a dict of keyword arguments.
        tolerance: how far an output may be off, as a share of its largest element.
    """
    path = path_of(destination)
    if path is not None and not path.lower().endswith(".npz"):
        raise UsageError(f"the check's file comes first, and its name ends in .npz, not {path!r}")
    parsed = parsed_graph(graph)
    names = in_memory.interface_of_file(graph) if parsed is None else parsed.interface()
    sample = samples.run_model(model, inputs, *names)
    if tolerance is not None:
        sample = replace(sample, tolerance=samples.checked_tolerance(tolerance))
    samples.write_sample(sample, destination)
