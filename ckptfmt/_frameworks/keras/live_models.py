"""A live Keras model as the source of another's weights."""

import sys
from io import BytesIO
from typing import Any

from ckptfmt._model.errors import UsageError


def as_file(model: Any) -> BytesIO:
    """Return the .keras file that a model would save, in memory."""
    if not model.built:
        raise UsageError(f"{model.name} is not built, so it has no weights; call it on a batch")
    file = BytesIO()
    try:
        # Keras's public functions write only to paths.
        sys.modules["keras.src.saving.saving_lib"].save_model(model, file)
    except (NotImplementedError, TypeError) as error:
        raise UsageError(
            f"Keras can't make a config of {model.name}; pass ckptfmt.keras.capture(model) instead"
        ) from error
    file.seek(0)
    return file
