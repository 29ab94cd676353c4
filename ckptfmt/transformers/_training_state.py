"""The files that a Trainer leaves out under `save_only_model`, in the form in which it reads them.

Writing them here lets the largest, the optimizer's, be written while training goes on.
"""

import copy
import os
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ckptfmt._model.errors import StorageError
from ckptfmt._storage.source import accessing


def is_replicated(args: Any, optimizer: Any) -> bool:
    """Tell whether each process has the whole model and optimizer, as plain files hold them."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return (
        optimizer.accelerator_state.distributed_type in ("NO", "MULTI_CPU", "MULTI_GPU")
        and args.device.type in ("cpu", "cuda", "mps")
        and not any(hasattr(parameter, "device_mesh") for parameter in parameters)
    )


def generators_file(args: Any) -> dict[str, Any]:
    """Return the name and the contents of this process's file of random states."""
    states: dict[str, Any] = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "cpu": torch.get_rng_state(),
    }
    if torch.cuda.is_available():
        is_distributed = args.parallel_mode.value == "distributed"
        states["cuda"] = (
            torch.cuda.get_rng_state_all() if is_distributed else torch.cuda.get_rng_state()
        )
    rank = f"_{args.process_index}" if args.world_size > 1 else ""
    return {f"rng_state{rank}.pth": states}


def shared_files(optimizer: Any, scheduler: Any) -> dict[str, Any]:
    """Return the other files' names and contents, as copies that training can't change."""
    optimizer_state = optimizer.state_dict()
    # With these in its memo, deepcopy makes no second copy of the slots on the device.
    on_cpu = {
        id(value): value.detach().to("cpu", copy=True)
        for slots in optimizer_state.get("state", {}).values()
        if isinstance(slots, Mapping)
        for value in slots.values()
        if torch.is_tensor(value)
    }
    files = {"optimizer.pt": optimizer_state, "scheduler.pt": scheduler.state_dict()}
    if optimizer.scaler is not None:
        files["scaler.pt"] = optimizer.scaler.state_dict()
    return copy.deepcopy(files, on_cpu)


def write(folder: str, files: Mapping[str, Any]) -> None:
    for name, contents in files.items():
        path = os.path.join(folder, name)
        with accessing(path, "write"):
            os.makedirs(folder, exist_ok=True)
            try:
                torch.save(contents, path)
            except RuntimeError as error:  # As torch reports a full disk.
                raise StorageError(f"cannot write: {error}", path=path) from error
