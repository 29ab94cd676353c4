"""What a format declares, and what its reader returns."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, Self

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError, quote_names
from ckptfmt._storage.output import Output
from ckptfmt._storage.source import Source

if TYPE_CHECKING:  # Only a reset needs it.
    from ckptfmt._model.graph import Graph

PARTS = ("weights", "slots", "hyperparameters", "step", "state")


@dataclass(frozen=True)
class ReadResult:
    """A checkpoint, and all else that a built-in format's reader learnt from its file.

    Attributes:
        notes: what the reader assumed, or wants the user to know.
        binding_notes: how slots were given to weights, which matters only where slots are used.
        left_out: what the file holds besides a checkpoint, such as "the graph".
        checksums: the kind of checksums that cover the tensors, if any.
        has_manifest: whether the checkpoint was read by a manifest of ours.
        graph: describes the graph around the weights, if there is one. Only some callers ask.
        rewrite: writes the file again with another checkpoint's values, keeping its structure,
            for a reset. None if the format's `write` does that.
    """

    checkpoint: Checkpoint
    notes: tuple[str, ...] = ()
    binding_notes: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    checksums: str | None = None
    has_manifest: bool = False
    graph: Callable[[], "Graph"] | None = None
    rewrite: Callable[[Checkpoint, Output], None] | None = None

    @classmethod
    def from_manifest(cls, checkpoint: Checkpoint) -> Self:
        """Describe a checkpoint that was unpacked by its manifest, which has its checksums."""
        return cls(checkpoint, checksums="xxh3", has_manifest=True)


@dataclass(frozen=True, kw_only=True)
class Format:
    """A file format, and its way to and from the model.

    Attributes:
        name: what `--from`, `--to` and `format=` call it.
        suffixes: the endings of output names that choose it.
        summary: one line, which `ckptfmt formats --json` shows.
        detect: whether a source is of this format, judged by content. It must be quick.
        read: gives a source's checkpoint, whose tensors `Source.tensor` makes lazy. A built-in
            format's gives a `ReadResult`.
        write: None if the format is only read.
        holds: the parts of a checkpoint that its files can have, of "weights", "slots",
            "hyperparameters", "step" and "state". A plug-in's `write` is given no others, and
            they count as lost.
        publish: what `weights_only` leaves of a checkpoint for this format, if its weights are
            of no use without some of the state, such as a config.
        metadata: what becomes of a safetensors header's text: it is "kept" for whoever loads the
            file, only its "manifest" has it, or it is lost.
        shards: whether `write` honours `Output.max_shard_size`.
    """

    name: str
    suffixes: tuple[str, ...]
    summary: str
    detect: Callable[[Source], bool]
    read: Callable[[Source], Checkpoint | ReadResult]
    write: Callable[[Checkpoint, Output], None] | None = None
    holds: tuple[str, ...] = PARTS
    publish: Callable[[Checkpoint], Checkpoint] | None = None
    metadata: Literal["kept", "manifest"] | None = None
    shards: bool = False

    def __post_init__(self) -> None:
        if unknown := [part for part in self.holds if part not in PARTS]:
            raise UsageError(
                f"a format holds some of {quote_names(PARTS)}, not {quote_names(unknown)}"
            )

    def read_result(self, source: Source) -> ReadResult:
        """Read a source, and return a `ReadResult` whichever of the two kinds `read` gives."""
        result = self.read(source)
        return result if isinstance(result, ReadResult) else ReadResult(result)


def deferred(module: str, function: str) -> Callable[..., Any]:
    """Return a function that is imported when it is first called, to keep detection light."""
    return lambda *args: getattr(import_module(module), function)(*args)
