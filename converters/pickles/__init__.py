"""Plain pickles of arrays, as detectron2, Paddle and many JAX programs write them.

`_loader` runs one on the inert machine of the torch converter, and leaves its arrays in the file.
`_reader` finds the checkpoint in the result, with the help of `_paddle` and `_trees`.
"""

import re

from ckptfmt._storage.format import Format, deferred

# A protocol's number, or the start of a dict in the two protocols that have none.
_START = re.compile(rb"\x80[\x02-\x05][^\0]|\(dp\d+\n|\}q[\0\1]")

FORMAT = Format(
    name="pickle",
    suffixes=(),
    summary="a plain pickle of arrays, as from detectron2, Paddle or JAX",
    detect=lambda source: _START.match(source.head) is not None,
    read=deferred(f"{__name__}._reader", "read"),
)
