"""Writing torch's zip format."""

from collections import Counter
from itertools import count
from typing import Any

import numpy as np

from ckptfmt._frameworks.torch import vocabulary as words
from ckptfmt._frameworks.torch.assembly import assemble
from ckptfmt._frameworks.torch.harmless_records import is_harmless
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.records import Global
from ckptfmt._model.tensor import Tensor, has_whole_rows
from ckptfmt._native.packing import Carrier, Packing
from ckptfmt._storage.output import Output
from ckptfmt._storage.zip_writer import ZipWriter
from ckptfmt.converters.torch import _pickler

_ROOT = "archive/"
_STORAGE = "data/"


def _holds(tensor: Tensor) -> bool:
    return tensor.dtype in words.DTYPE_NAMES and has_whole_rows(tensor)


def write(checkpoint: Checkpoint, output: Output) -> None:
    numbers = count()
    carrier = Carrier(
        name=words.FORMAT_NAME,
        holds=_holds,
        key=lambda _: f"{_STORAGE}{next(numbers)}",
        copies=False,
    )
    packing = Packing(checkpoint, carrier)
    withheld: Counter[str] = Counter()

    def locate(tensor: Tensor) -> tuple[str, Tensor]:
        # A counter that the layout holds as a tensor is no tensor of the checkpoint's.
        key = packing.key_of(tensor) or packing.include(carrier.key(""), tensor)
        return key.removeprefix(_STORAGE), packing.tensors[key]

    def withhold(value: Any) -> bool:
        if output.options.trust_records or is_harmless(value):
            return False
        withheld[str(value if type(value) is Global else value.cls)] += 1
        return True

    saved = assemble(checkpoint, objects=output.options.trust_records)
    pickled = _pickler.dumps(saved, locate, withhold)
    output.lose(
        [f"the pickled {name!r} ({times} in all)" for name, times in withheld.items()],
        "torch.load would import and run these; if you trust the source, --trust-records writes "
        "them back.",
    )
    first = [
        packing.include(name, Tensor(np.frombuffer(data, np.uint8)))
        for name, data in ((words.PICKLE, pickled), (words.BYTE_ORDER, b"little"))
    ]
    keys = list(dict.fromkeys([*first, *packing.tensors]))
    archive = ZipWriter(output.main_file())
    sums = archive.add([(_ROOT + key, b"", packing.tensors[key]._blob) for key in keys])
    archive.add_bytes(_ROOT + "version", b"3\n")
    digests = {key: own.digests for key, own in zip(keys, sums, strict=True)}
    archive.add_bytes(_ROOT + words.MANIFEST, packing.manifest(digests))
    archive.finish()
