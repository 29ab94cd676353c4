"""The writer of torch's zip format."""

from itertools import count

import numpy as np

from ckptfmt._frameworks.torch import vocabulary
from ckptfmt._frameworks.torch.assembly import assemble
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.tensor import Tensor
from ckptfmt._native.packing import Carrier, Packing
from ckptfmt._storage.output import Output
from ckptfmt._storage.zip_writer import ZipWriter
from ckptfmt.converters.torch import _pickler
from ckptfmt.converters.torch.plain_archive import ROOT, Censor, can_hold


def write(checkpoint: Checkpoint, output: Output) -> None:
    """Write an archive that torch.load reads, with a manifest that it passes over."""
    storage_numbers = count()
    carrier = Carrier(
        name=vocabulary.FORMAT_NAME,
        holds=can_hold,
        key=lambda _: f"{vocabulary.STORAGE_FOLDER}{next(storage_numbers)}",
        copies=False,
    )
    packing = Packing(checkpoint, carrier)
    pickled = _pickle(checkpoint, packing, carrier, output)

    # As tensors of the packing, these two get checksums in the manifest.
    pickle_key = packing.include(vocabulary.PICKLE, _as_tensor(pickled))
    byte_order_key = packing.include(vocabulary.BYTE_ORDER, _as_tensor(b"little"))
    keys = list(dict.fromkeys([pickle_key, byte_order_key, *packing.tensors]))

    archive = ZipWriter(output.main_file())
    written = archive.add([(ROOT + key, b"", packing.tensors[key]._blob) for key in keys])
    archive.add_bytes(ROOT + "version", b"3\n")
    digests = {key: member.digests for key, member in zip(keys, written, strict=True)}
    archive.add_bytes(ROOT + vocabulary.MANIFEST, packing.manifest(digests))
    archive.finish()


def _pickle(checkpoint: Checkpoint, packing: Packing, carrier: Carrier, output: Output) -> bytes:
    """Return the pickle of a checkpoint, and report each record that is withheld as a loss."""
    is_trusted = output.options.trust_records

    def locate(tensor: Tensor) -> tuple[str, Tensor]:
        key = packing.key_of(tensor)
        if not key:  # A counter that the layout holds as a tensor is no tensor of the checkpoint's.
            key = packing.include(carrier.key(""), tensor)
        return key.removeprefix(vocabulary.STORAGE_FOLDER), packing.tensors[key]

    censor = Censor(output)
    pickled = _pickler.dumps(assemble(checkpoint, objects=is_trusted), locate, censor.withholds)
    censor.report()
    return pickled


def _as_tensor(data: bytes) -> Tensor:
    return Tensor(np.frombuffer(data, np.uint8))
