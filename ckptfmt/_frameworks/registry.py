"""The frameworks whose optimizers are known, by the name that `variant["framework"]` stores."""

from dataclasses import dataclass

from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.variant import Variant

_UPDATE_SETTINGS = frozenset(
    {"lr", "momentum", "dampening", "weight_decay", "betas", "eps", "alpha", "rho"}
)


@dataclass(frozen=True, kw_only=True)
class Framework:
    """The habits that a framework's optimizers share."""

    lazy_slots: bool = False
    how_to_build: str | None = None
    update_settings: frozenset[str] = _UPDATE_SETTINGS
    derived_settings: frozenset[str] = frozenset({"initial_lr"})

    def makes_slots_lazily(self, algorithm: str | None) -> bool:
        """Tell whether an optimizer has no slots until its first step."""
        return self.lazy_slots and algorithm != "adagrad"


_FRAMEWORKS = {
    "torch": Framework(lazy_slots=True),
    "keras": Framework(
        how_to_build=(
            "Keras makes them, if it has any, in optimizer.build(model.trainable_variables)"
        )
    ),
    "optax": Framework(),
    "onnx": Framework(),
    "popart": Framework(),
}


def framework_named(name: str | None) -> Framework | None:
    """Return the framework that is stored under this name, if it is a known one."""
    return _FRAMEWORKS.get(name or "")


def framework_of(optimizer: Optimizer) -> Framework:
    """Return an optimizer's framework, or one with no habits if it names none that is known."""
    return framework_named(Variant.of(optimizer).framework) or Framework()
