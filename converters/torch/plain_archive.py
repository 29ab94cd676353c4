"""Writing any value as torch.save would, with no manifest."""

from collections import Counter
from typing import Any

from ckptfmt._frameworks.torch import vocabulary
from ckptfmt._frameworks.torch.harmless_records import is_harmless
from ckptfmt._model.options import option
from ckptfmt._model.records import Global
from ckptfmt._model.tensor import Tensor, has_whole_rows
from ckptfmt._storage.output import Output
from ckptfmt._storage.zip_writer import ZipWriter
from ckptfmt.converters.torch import _pickler

ROOT = "archive/"


def can_hold(tensor: Tensor) -> bool:
    return tensor.dtype in vocabulary.DTYPE_NAMES and has_whole_rows(tensor)


class Censor:
    """Keeps out of an output's pickles the records that loading would run, unless trusted."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._withheld: Counter[str] = Counter()

    def withholds(self, value: Any) -> bool:
        if self._output.options.trust_records or is_harmless(value):
            return False
        self._withheld[str(value if type(value) is Global else value.cls)] += 1
        return True

    def report(self) -> None:
        """Declare all that was withheld as lost."""
        self._output.lose(
            [f"the pickled {name!r} ({times} in all)" for name, times in self._withheld.items()],
            "torch.load would import and run these; if you trust the source, "
            f"{option('trust_records', True)} writes them back.",
        )


class PlainArchive:
    """A value that is pickled now, so that losses are known, and written later."""

    def __init__(self, value: Any, censor: Censor) -> None:
        self._storages: dict[object, tuple[str, Tensor]] = {}
        self._pickled = _pickler.dumps(value, self._locate, censor.withholds)

    def _locate(self, tensor: Tensor) -> tuple[str, Tensor]:
        return self._storages.setdefault(tensor._identity, (str(len(self._storages)), tensor))

    def write(self, archive: ZipWriter) -> int:
        """Write the whole archive, and return its size."""
        archive.add_bytes(ROOT + vocabulary.PICKLE, self._pickled)
        archive.add_bytes(ROOT + vocabulary.BYTE_ORDER, b"little")
        folder = ROOT + vocabulary.STORAGE_FOLDER
        archive.add([(folder + key, b"", tensor._blob) for key, tensor in self._storages.values()])
        archive.add_bytes(ROOT + "version", b"3\n")
        return archive.finish()


def trusted_pickle(value: Any) -> bytes:
    """Pickle records that the caller itself has made, and that hold no tensors."""

    def locate(tensor: Tensor) -> tuple[str, Tensor]:
        raise TypeError("a bare pickle has no place for a tensor")

    return _pickler.dumps(value, locate, lambda _: False)
