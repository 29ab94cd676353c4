"""Checkpoints for Hugging Face's Trainer that are checked, and that a killed run can resume from.

`Trainer(..., callbacks=[Checkpointer()]).train(resume_from_checkpoint=latest(output_dir))`
"""

try:
    import transformers as _transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "ckptfmt.transformers needs transformers: pip install 'transformers[torch]'",
        name="transformers",
    ) from error

from ckptfmt.transformers._checkpointer import Checkpointer
from ckptfmt.transformers._saves import latest

__all__ = ["Checkpointer", "latest"]
