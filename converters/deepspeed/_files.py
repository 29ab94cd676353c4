"""The files of one save: that every rank's are there, and that they are of a kind that we read."""

import re
from collections.abc import Mapping
from typing import Any

from ckptfmt._frameworks.torch.vocabulary import tensor_in
from ckptfmt._model.errors import InvalidFileError, UnsupportedError, quote_names
from ckptfmt._storage.source import Source, parsing
from ckptfmt.converters.torch import saved_objects

WHOLE_MODEL = "mp_rank_00_model_states.pt"
_MODEL_PART = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_PARTITION = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
_OPTIMIZER_FILES = (_PARTITION, f"bf16_{_PARTITION}")
_MOST_RANKS = 2**17  # A damaged count must not cost time.

_TENSOR_PARALLEL, _PIPELINE, _EXPERTS = (
    f"{kind} parallelism" for kind in ("tensor", "pipeline", "expert")
)
# What shows in the name of a file → the feature that wrote it. A pipeline's stages are numbered
# like the ranks of tensor parallelism, so its layers are looked for first.
_UNREAD_FEATURES = {
    r"expp_rank_\d+.*|.*expert_\d+.*_states\.pt": _EXPERTS,
    r"layer_\d+.*model_states\.pt": _PIPELINE,
    r"(.*_)?mp_rank_0*[1-9]\d*_.*states\.pt": _TENSOR_PARALLEL,
    r"offloaded_tensors": "offloading to NVMe",
}


def unread_feature(feature: str) -> UnsupportedError:
    return UnsupportedError(
        f"DeepSpeed saved this with {feature}, which ckptfmt doesn't read; load it in the program "
        "that trained it, and save the whole model from there"
    )


class SaveFiles:
    """The files of a save.

    Attributes:
        folder: the save's folder.
        torch_files: opens any of them.
        model: what the first model file holds.
    """

    def __init__(self, folder: Source) -> None:
        self.folder = folder
        self._names = set(folder.listing())
        for pattern, feature in _UNREAD_FEATURES.items():
            if any(re.fullmatch(pattern, name) for name in self._names):
                raise unread_feature(feature)
        self.torch_files = saved_objects.TorchFiles(folder)
        self._model_pattern = self._pattern_in_use((WHOLE_MODEL, _MODEL_PART))
        if self._model_pattern is None:
            lacking = f"{WHOLE_MODEL!r} or, for stage 3, {_MODEL_PART.format(0)!r}"
            raise InvalidFileError(f"this DeepSpeed checkpoint lacks rank 0's model: {lacking}")
        [first] = self._of_all_ranks(self._model_pattern, 1)
        self.model: dict[Any, Any] = self.torch_files.load(first)
        if parallelism := _parallelism_of(self.model):
            raise unread_feature(parallelism)

    @property
    def splits_weights(self) -> bool:
        """Whether the ranks hold only parts of the weights, as in stage 3."""
        return self._model_pattern == _MODEL_PART

    def models(self, ranks: int) -> list[Any]:
        """Return what each rank's model file holds, in stage 3."""
        models = [self.model]
        for name in self._of_all_ranks(_MODEL_PART, ranks)[1:]:
            model = self.torch_files.load(name)
            if model.get("global_steps") != self.model.get("global_steps"):
                raise InvalidFileError(f"{name!r} is of another step than rank 0's file")
            # These are large and the same for every rank, of which there may be thousands.
            models.append({k: v for k, v in model.items() if k not in ("module", "param_shapes")})
        return models

    def partitions(self) -> list[dict[str, Any]]:
        """Return the optimizer's state that each rank saved."""
        pattern = self._pattern_in_use(_OPTIMIZER_FILES)
        if pattern is None:
            weights = "" if self.splits_weights else f"; {WHOLE_MODEL!r} has the weights alone"
            raise InvalidFileError(
                f"this DeepSpeed checkpoint lacks the optimizer file of every rank{weights}"
            )
        [first_name] = self._of_all_ranks(pattern, 1)
        partitions = [self._partition(first_name)]
        ranks = rank_count(partitions[0])
        for name in self._of_all_ranks(pattern, ranks)[1:]:
            partitions.append(self._partition(name))
            if rank_count(partitions[-1]) != ranks:
                raise InvalidFileError(f"{name!r} is not from the run of {ranks} ranks")
        return partitions

    def _partition(self, name: str) -> dict[str, Any]:
        partition: dict[str, Any] = self.torch_files.load(name)["optimizer_state_dict"]
        if partition.get("ds_zero_partition_groups"):
            raise unread_feature(_EXPERTS)
        partition.pop("param_slice_mappings", None)  # It is wrong under round_robin_gradients.
        return partition

    def _pattern_in_use(self, patterns: tuple[str, ...]) -> str | None:
        """Return the one of these patterns that some rank's file is named by, if any."""
        unnumbered = {re.sub(r"(?<=zero_pp_rank_)\d+", "{}", name) for name in self._names}
        in_use = [pattern for pattern in patterns if pattern in unnumbered]
        if len(in_use) > 1:
            names = quote_names(pattern.format("*") for pattern in in_use)
            raise InvalidFileError(f"two runs have saved here, as {names}; delete the older files")
        return in_use[0] if in_use else None

    def _of_all_ranks(self, pattern: str, ranks: int) -> list[str]:
        names = [pattern.format(rank) for rank in range(ranks)]
        for rank, name in enumerate(names):
            if name not in self._names:
                raise InvalidFileError(
                    f"rank {rank} is missing from this DeepSpeed checkpoint: it lacks {name!r}. "
                    "If each node saved to a disk of its own, copy all their files into one folder"
                )
            # Nothing else in a file of stage 3 tells whose part it holds.
            saved_by = re.search(
                r"zero_pp_rank_(\d+)", self.torch_files.name_when_saved(name) or ""
            )
            if saved_by and saved_by[1] != str(rank):
                raise InvalidFileError(
                    f"{name!r} was saved by rank {saved_by[1]}, and renamed or copied since; give "
                    "each rank's file its own name back"
                )
        return names


def rank_count(partition: Mapping[str, Any]) -> int:
    """Return the number of ranks that share the optimizer, which stages 1 and 2 have per group."""
    counts = partition["partition_count"]
    distinct = set(counts) if type(counts) is list else {counts}
    if len(distinct) > 1:
        raise unread_feature(_EXPERTS)
    [count] = distinct
    return _checked_count(count)


def world_size(model: Mapping[Any, Any]) -> int:
    """Return the number of ranks by a model file, for a save that has no optimizer."""
    return _checked_count(model["dp_world_size"])


def _checked_count(count: Any) -> int:
    if type(count) is not int or not 0 < count <= _MOST_RANKS:
        raise ValueError(f"its number of ranks is not from 1 to {_MOST_RANKS:,}")
    return count


def _parallelism_of(model: Mapping[Any, Any]) -> str | None:
    """Return the kind of model parallelism that a model file tells of, if any."""
    degrees = model.get("checkpoint_parallel_dimensions") or {}
    if model["module"] is None or degrees.get("pp_degree", 1) != 1:
        return _PIPELINE
    if model.get("num_experts"):
        return _EXPERTS
    if degrees.get("tp_degree", 1) != 1 or model.get("mp_world_size", 1) != 1:
        return _TENSOR_PARALLEL
    return None


def is_part(file: Source) -> bool:
    """Tell whether a file is one of DeepSpeed's, and holds less than a whole model."""
    saved = file.once(saved_objects.load)
    if type(saved) is not dict or "ds_version" not in saved:
        return False
    with parsing("DeepSpeed's file"):
        if "module" not in saved:
            partition = saved.get("optimizer_state_dict")
            return isinstance(partition, dict) and "partition_count" in partition
        return _parallelism_of(saved) is not None or bool(placeholders_in(saved))


def refusal_of_part(file: Source) -> UnsupportedError:
    """Return the error for a file that was named in place of a save's folder."""
    if not is_part(file):
        return UnsupportedError("a DeepSpeed checkpoint is a folder, and this is a file")
    saved = file.once(saved_objects.load)
    if "module" in saved and (feature := _parallelism_of(saved)):
        return unread_feature(feature)
    return UnsupportedError(
        "this is one rank's part of a DeepSpeed checkpoint; name the folder that has the files "
        "of all the ranks"
    )


def placeholders_in(model: Mapping[Any, Any]) -> list[str]:
    """Return the weights that a model file has no values for. Stage 3 gives them the shape [0]."""
    module = model["module"]
    if not isinstance(module, dict):
        return []
    shapes = dict(model.get("frozen_param_shapes") or {})
    for buffer in model.get("param_shapes") or []:
        shapes |= buffer
    names = []
    for name, value in module.items():
        tensor = tensor_in(value)
        if tensor is None or tensor.shape != (0,):
            continue
        # Only its true shape tells a placeholder from a weight that is really empty.
        stored_name = (model.get("shared_params") or {}).get(name, name)
        if stored_name not in shapes or 0 not in shapes[stored_name].args[0]:
            names.append(name)
    buffers = set(model.get("buffer_names") or ())
    return [name for name in names if name not in buffers and not is_extra_state(name)]


def is_extra_state(name: str) -> bool:
    return name.endswith("_extra_state")
