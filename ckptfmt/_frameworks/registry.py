"""The frameworks whose optimizers are known, by the name that `variant["framework"]` stores."""

from ckptfmt._frameworks.flax.algorithms import OPTAX
from ckptfmt._frameworks.forms import Framework as Framework
from ckptfmt._frameworks.keras.algorithms import KERAS
from ckptfmt._frameworks.tensorflow.algorithms import TENSORFLOW
from ckptfmt._frameworks.torch.algorithms import TORCH
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.variant import Variant

# Those between which optimizers are handed over.
FRAMEWORKS = {framework.name: framework for framework in (TORCH, KERAS, OPTAX)}
_OTHERS = {name: Framework(name=name) for name in ("onnx", "popart")}
_OTHERS[TENSORFLOW.name] = TENSORFLOW  # It is only read, so it only hands over.


def framework_named(name: str | None) -> Framework | None:
    """Return the framework that is stored under this name, if it is a known one."""
    return FRAMEWORKS.get(name or "") or _OTHERS.get(name or "")


def framework_of(optimizer: Optimizer) -> Framework:
    """Return an optimizer's framework, or one with no table if it names none that is known."""
    name = Variant.of(optimizer).framework or ""
    return framework_named(name) or Framework(name=name)
