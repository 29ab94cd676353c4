"""Running a graph in onnxruntime."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ckptfmt._model.dtypes import Array
from ckptfmt._model.errors import RefusedError, UnsupportedError

_ONLY_FATAL_ERRORS = 4
# onnxruntime's names for the types that NumPy calls otherwise.
_NUMPY_NAMES = {"float": "float32", "double": "float64"}


class Session:
    """A graph's file, loaded to be run on the CPU.

    Attributes:
        inputs, outputs: their names, in order. An input that has an initializer is a weight.
    """

    def __init__(self, path: str) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        try:
            import onnxruntime
        except ImportError as error:
            raise UnsupportedError("a check needs onnxruntime: pip install onnxruntime") from error
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _ONLY_FATAL_ERRORS
        with _running():
            self._session = onnxruntime.InferenceSession(
                path, options, providers=["CPUExecutionProvider"]
            )
        self._types = {value.name: value.type for value in self._session.get_inputs()}
        self.inputs = list(self._types)
        self.outputs = [value.name for value in self._session.get_outputs()]

    def run(self, inputs: Mapping[str, Array], outputs: list[str]) -> dict[str, Any]:
        """Return some of the outputs for these inputs."""
        feeds = {name: _as_type(array, self._types[name]) for name, array in inputs.items()}
        with _running():
            return dict(zip(outputs, self._session.run(outputs, feeds), strict=True))


def _as_type(array: Array, onnx_type: str) -> Array:
    """Give an input the width that the graph takes, since NumPy's defaults are often wider."""
    name = onnx_type.removeprefix("tensor(").removesuffix(")")
    dtype = np.sctypeDict.get(_NUMPY_NAMES.get(name, name))
    if dtype is None or np.dtype(dtype).kind != array.dtype.kind:
        return array
    return array.astype(dtype)


@contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors have no common class.
        reason = " ".join(str(error).split())
        raise RefusedError(
            f"nothing was changed, since onnxruntime could not run the check: {reason}"
        ) from error
