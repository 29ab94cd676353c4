"""The inputs and expected outputs of a check: from a file or a live model, and into a file."""

import inspect
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO
from numbers import Real
from typing import Any

import numpy as np

from ckptfmt._files.in_memory import is_instance
from ckptfmt._frameworks.torch import live_modules
from ckptfmt._model.dtypes import Array, DType
from ckptfmt._model.errors import UsageError, quote_names
from ckptfmt._model.options import option
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.files import Location, as_file
from ckptfmt._storage.output import WriteOptions, writing
from ckptfmt._storage.source import Source, errors_at, parsing

# A file, its arrays, or a model and its inputs.
CheckLike = Location | Mapping[str, Any] | tuple[Any, Any] | None

# How far results that were computed in a dtype may be apart, as a share of the largest.
_USUAL_TOLERANCE = 1e-4
_TOLERANCES = {DType.FLOAT16: 1e-2, DType.BFLOAT16: 5e-2}
_TOLERANCE_KEY = "ckptfmt.tolerance"


@dataclass(frozen=True)
class Sample:
    """Inputs, and the outputs that they should give, by the graph's names.

    Attributes:
        tolerance: None if it follows from the dtypes.
    """

    inputs: dict[str, Array]
    outputs: dict[str, Array]
    tolerance: float | None = None


def tolerance_for(dtypes: Sequence[DType | None]) -> float:
    """Return the tolerance for results that passed through these dtypes."""
    return max([_USUAL_TOLERANCE, *(_TOLERANCES[each] for each in _TOLERANCES if each in dtypes)])


def sample_of(check: CheckLike, inputs: Sequence[str], outputs: Sequence[str]) -> Sample:
    """Return what a check stands for, given the names of the graph's inputs and outputs."""
    if isinstance(check, tuple | list) and len(check) == 2 and callable(check[0]):
        return run_model(check[0], check[1], inputs, outputs)
    if isinstance(check, Mapping):
        return _sorted_out({k: _array(value) for k, value in check.items()}, inputs, outputs)
    if check is None or isinstance(check, tuple | list | bool) or callable(check):
        raise UsageError(f"{option('check')} takes a file, a dict of arrays or (model, inputs)")
    with Source(check) as source, errors_at(source.name):
        file = as_file(source.blob)
        if not zipfile.is_zipfile(file):
            raise UsageError("a check's file is an .npz of inputs and expected outputs")
        file.seek(0)
        with parsing("the check's file"), np.load(file, allow_pickle=False) as archive:
            arrays = {name: np.asarray(archive[name]) for name in archive.files}
        return _sorted_out(arrays, inputs, outputs)


def _sorted_out(arrays: dict[str, Array], inputs: Sequence[str], outputs: Sequence[str]) -> Sample:
    """Tell inputs from outputs. Nothing may be left over, which would seem to be checked."""
    tolerance = arrays.pop(_TOLERANCE_KEY, None)
    given = {name: arrays.pop(name) for name in inputs if name in arrays}
    expected = {name: arrays.pop(name) for name in outputs if name in arrays}
    if arrays or len(given) < len(inputs) or not expected:
        raise UsageError(
            f"the check has {quote_names([*given, *expected, *arrays]) or 'nothing'}, but needs "
            f"just the graph's inputs, {quote_names(inputs) or 'none'}, "
            f"and its outputs, {quote_names(outputs)}"
        )
    return Sample(given, expected, None if tolerance is None else checked_tolerance(tolerance))


def checked_tolerance(tolerance: Any) -> float:
    """Refuse a tolerance that is no number, or under which anything would pass."""
    value = np.asarray(tolerance)
    if value.shape or value.dtype.kind not in "fi" or not 0 <= value < 1:
        raise UsageError("a check's tolerance must be a number from 0 to below 1")
    return float(value)


def write_sample(sample: Sample, destination: Location) -> None:
    """Write a sample as an .npz file."""
    arrays = sample.outputs | sample.inputs
    if sample.tolerance is not None:
        arrays[_TOLERANCE_KEY] = np.array(sample.tolerance)
    buffer = BytesIO()
    # `numpy.savez` would take an input called "file" for its own argument.
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    with writing(destination, WriteOptions()) as output:
        output.write([buffer.getvalue()])


def run_model(model: Any, given: Any, inputs: Sequence[str], outputs: Sequence[str]) -> Sample:
    """Call a model, and give its arguments and its results the graph's names."""
    feeds = {name: _array(value) for name, value in _named_inputs(model, given, inputs).items()}
    results = _named(_call(model, given), outputs)
    if not results:
        raise UsageError("the model of the check returned no array")
    dtypes = [Tensor(value).dtype for value in results.values()]
    # A model may compute in a narrower dtype than it returns.
    dtypes += [dtype for dtype in _TOLERANCES if dtype.value in _computes_in(model)]
    tolerance = tolerance_for(dtypes)
    expected = {name: _array(value) for name, value in results.items()}
    return Sample(feeds, expected, None if tolerance == _USUAL_TOLERANCE else tolerance)


def _computes_in(model: Any) -> set[str]:
    """Return the names of the dtypes in which a model says that it computes."""
    if is_instance(model, "keras", "Layer"):
        return {layer.compute_dtype for layer in (model, *getattr(model, "layers", ()))}
    return live_modules.dtype_names(model) if live_modules.is_module(model) else set()


def _call(model: Any, given: Any) -> Any:
    """Call a model as its framework does for inference."""
    if is_instance(model, "keras", "Layer"):
        return model(given, training=False)
    arguments = _arguments(given)
    if not live_modules.is_module(model):
        return model(*arguments[0], **arguments[1])
    positional, keywords = live_modules.as_argument(model, arguments)
    with live_modules.evaluating(model):
        return model(*positional, **keywords)


def _arguments(given: Any) -> tuple[list[Any], dict[str, Any]]:
    """Return a call's positional and keyword arguments. A dict is keywords, and a tuple several."""
    if isinstance(given, Mapping):
        return [], dict(given)
    return list(given) if isinstance(given, tuple) else [given], {}


def _named_inputs(model: Any, given: Any, names: Sequence[str]) -> dict[str, Any]:
    """Return the value of each of a graph's inputs.

    An exporter takes the arguments in the order of the model's signature. It may make an input of
    a number, and leave out one that the model doesn't use.
    """
    if isinstance(given, Mapping) and all(_is_array(given.get(name)) for name in names):
        return {name: given[name] for name in names}
    arguments = _by_parameter(model, given)
    arrays, with_numbers = list(_arrays_in(arguments)), list(_arrays_in(arguments, Real))
    if len(arrays) > len(names) and all(_is_array(arguments.get(name)) for name in names):
        return {name: arguments[name] for name in names}
    values = arrays if len(arrays) >= len(names) else with_numbers
    if len(arrays) < len(names) != len(with_numbers):
        raise UsageError(f"the check needs an array for each of {quote_names(names)}")
    return dict(zip(names, values, strict=False))


def _by_parameter(model: Any, given: Any) -> dict[str, Any]:
    """Return a torch module's arguments by its parameters' names, and in their order."""
    if is_instance(model, "keras", "Layer") or not live_modules.is_module(model):
        return {"": given}
    positional, keywords = _arguments(given)
    try:
        return inspect.signature(model.forward).bind(*positional, **keywords).arguments
    except ValueError:  # A traced module has no signature.
        return {"": given}
    except TypeError as error:
        raise UsageError(f"the check's inputs don't fit its model: {error}") from error


def _named(value: Any, names: Sequence[str]) -> dict[str, Any]:
    """Name the arrays in a structure: by its keys if it has those names, and else in order."""
    if isinstance(value, Mapping) and all(_is_array(value.get(name)) for name in names):
        return {name: value[name] for name in names}
    return dict(zip(names, _arrays_in(value), strict=False))


def _arrays_in(value: Any, *other_types: type) -> Iterator[Any]:
    if _is_array(value) or isinstance(value, other_types):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays_in(item, *other_types)


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__")


def _array(value: Any) -> Array:
    """Return a copy of any framework's array, in a dtype that an .npz file can hold."""
    value = value if _is_array(value) else np.asarray(value)
    if isinstance(value, np.ndarray) and value.dtype.kind == "U":
        return value
    tensor = Tensor(value)
    return np.array(tensor.numpy(), None if tensor.dtype.in_numpy else np.float32)
