"""mmengine's EMAHook saves the average as "state_dict", and the weights as "ema_state_dict"."""

from typing import Any

from ckptfmt._frameworks.torch.containers import refilled

_MODEL, _AVERAGES = "state_dict", "ema_state_dict"
_COPY = "module."

NOTE = (
    f"mmengine saves the average as {_MODEL!r}, so the trained weights were taken from "
    f"{_AVERAGES!r}"
)


def has_averages(root: Any) -> bool:
    """Tell whether a saved object is a checkpoint that went through the hook."""
    if not isinstance(root, dict) or root.keys().isdisjoint(("meta", "message_hub")):
        return False
    return bool(_shared_keys(root)) and "steps" in root[_AVERAGES]


def exchanged(root: Any) -> Any:
    """Return a saved object with each weight and its average exchanged. Twice gives it back."""
    keys = _shared_keys(root)
    if not keys:
        return root
    model, averages = root[_MODEL], root[_AVERAGES]
    new_model = refilled(model, [(key, averages[_COPY + key]) for key in keys])
    new_averages = refilled(averages, [(_COPY + key, model[key]) for key in keys])
    return refilled(root, [(_MODEL, new_model), (_AVERAGES, new_averages)])


def _shared_keys(root: dict[Any, Any]) -> list[str]:
    model, averages = root.get(_MODEL), root.get(_AVERAGES)
    if not isinstance(model, dict) or not isinstance(averages, dict):
        return []
    return [key for key in model if type(key) is str and _COPY + key in averages]
