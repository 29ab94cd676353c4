"""Checkpoints for Hugging Face's Trainer that are checked, and that a killed run can resume from.

`Trainer(..., callbacks=[Checkpointer()]).train(resume_from_checkpoint=latest(output_dir))`
"""

try:
    import transformers.core_model_loading as _loading  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "ckptfmt.transformers needs transformers>=5.1: pip install -U 'transformers[torch]'",
        name="transformers",
    ) from error

from ckptfmt.transformers._checkpointer import Checkpointer
from ckptfmt.transformers._saves import latest

__all__ = ["Checkpointer", "latest"]
