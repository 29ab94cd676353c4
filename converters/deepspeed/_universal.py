"""Each parameter's master and slots in a universal checkpoint, which has a file for each."""

from collections.abc import Mapping
from math import prod
from typing import Any

from ckptfmt._model.errors import InvalidFileError
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt.converters.deepspeed._files import SaveFiles
from ckptfmt.converters.deepspeed._partitions import Shapes, Trained, named_groups, tensor_of

FOLDER = "zero"
SETTINGS = f"{FOLDER}/optimizer_state.pt"

_MASTER, _STEP = "fp32", "step"
_MOMENTS = ("exp_avg", "exp_avg_sq")


def read(files: SaveFiles, buffers: list[Shapes], settings: Mapping[str, Any]) -> Trained:
    """Read the trained parameters. The files of other weights are passed over, as some are wrong.

    Args:
        settings: what the file `SETTINGS` holds.
    """
    trained = Trained(named_groups(settings["param_groups"], buffers))
    # Converted from stage 3, it has rank 0's whole state dict in place of files for the steps.
    states = settings.get("optimizer_state_dict", {}).get("state", {})
    for number, shapes in enumerate(buffers):
        for name, shape in shapes.items():
            folder = f"{FOLDER}/{name}"
            slots = {}
            if f"{_STEP}.pt" in files.folder.member(folder).listing():
                slots[_STEP] = files.torch_files.load(f"{folder}/{_STEP}.pt")
            elif _STEP in states.get(number, {}):
                slots[_STEP] = states[number][_STEP]
            trained.masters[name] = _tensor(files, f"{folder}/{_MASTER}.pt", shape)
            for slot in _MOMENTS:
                slots[slot] = _tensor(files, f"{folder}/{slot}.pt", shape)
            trained.slots[name] = slots
    return trained


def _tensor(files: SaveFiles, name: str, shape: Shape) -> Tensor:
    """Read one file, whose tensor is bare and flat if it was converted from stage 3."""
    saved = files.torch_files.load(name)
    tensor = tensor_of(saved["param"] if isinstance(saved, dict) else saved)
    if tensor.shape not in (shape, (prod(shape),)):
        raise InvalidFileError(f"{name!r} is {describe(tensor)}, but its weight is {list(shape)}")
    return Tensor._lazy(tensor.dtype, shape, tensor._blob)
