"""TensorFlow's bundles: what a Saver, a tf.train.Checkpoint and a SavedModel keep variables in.

`files` finds a bundle's index, `_table` parses it, and `_bundle` makes tensors of its entries.
What they mean is in `ckptfmt._frameworks.tensorflow`.
"""

from ckptfmt._storage.format import Format, deferred
from ckptfmt.converters.tensorflow import files

FORMAT = Format(
    name="tensorflow",
    suffixes=(),
    summary="TensorFlow's Saver, tf.train.Checkpoint and SavedModel variables",
    detect=files.detect,
    read=deferred(f"{__name__}._reader", "read"),
)
