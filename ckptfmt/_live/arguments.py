"""The ways in which optimizers can be passed to `save` and `restore`."""

from collections.abc import Mapping
from typing import Any

from ckptfmt._model.errors import UsageError


def optimizers_and_policy(optimizers: Any, optimizer: Any) -> tuple[Any, str | None]:
    """In a restore, `optimizer=` is either a policy or, as in a save, the optimizer itself."""
    if isinstance(optimizer, str | None):
        return optimizers, optimizer
    if optimizers is not None:
        raise UsageError("the optimizer was passed twice")
    return optimizer, None


def named_optimizers(given: Any) -> dict[str, Any]:
    """From none, one, a list or a dict."""
    if given is None:
        return {}
    if isinstance(given, list | tuple):
        return {str(number): optimizer for number, optimizer in enumerate(given)}
    return dict(given) if isinstance(given, Mapping) else {"main": given}
