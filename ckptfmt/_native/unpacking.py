"""From a manifest, and the tensors found beside it, back to the checkpoint."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from ckptfmt._model.blob import Blob
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.collector import gc_paused
from ckptfmt._model.dtypes import BY_NAME, DType
from ckptfmt._model.errors import InvalidFileError, UnsupportedError, UsageError, quote_names
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.options import Spelling, option
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor, checked_shape, describe
from ckptfmt._native import schema, strict_json
from ckptfmt._native.nodes import SLOT_DEPTH, Decoder
from ckptfmt._native.packing import MANIFEST_START, stand_in
from ckptfmt._storage.checksums import DIGEST_LENGTH, Verified, chunk_count, is_sealed
from ckptfmt._storage.source import Source, parsing

T = TypeVar("T")

_HEX = "0123456789abcdef"

_IF_EDITED = (
    "If another tool edited the file on purpose, {} reads it as a plain one; "
    "otherwise fetch or restore it again."
)
_IGNORE_MANIFEST = option("ignore_manifest", True)
IF_EDITED = Spelling(
    _IF_EDITED.format(_IGNORE_MANIFEST.command_line), _IF_EDITED.format(_IGNORE_MANIFEST.python)
)


def unpack(
    source: Source, container: str, text: bytes, stored: Mapping[str, Tensor | Blob]
) -> Checkpoint:
    """Return the checkpoint that a manifest's text describes.

    `stored` is all that the container holds, by key: bare bytes where it keeps no types.
    """
    manifest = parse(text, container)
    with gc_paused(len(stored)):
        return build(manifest, _tensors(source, manifest.tensors, stored))


def parse(text: bytes, container: str) -> schema.Manifest:
    """Decode a manifest, which must have been written for this kind of container."""
    advice = "Fetch or restore it again." if container == schema.FOLDER else str(IF_EDITED)
    manifest = _decode(text, advice)
    has_grids = any(entry.grid is not None for entry in manifest.tensors)
    has_pieces = bool(manifest.shards or manifest.grids or has_grids)
    kind = schema.FOLDER if has_pieces and container != schema.FOLDER else manifest.container
    if kind != container:
        raise InvalidFileError(
            f"the manifest was written for a {kind!r} file, and this is a {container!r} one. "
            f"{advice}",
            rule="manifest-container",
        )
    return manifest


def build(manifest: schema.Manifest, tensors: list[Tensor]) -> Checkpoint:
    """Return a manifest's checkpoint, given its tensors in its order."""
    unused = set(range(len(tensors)))

    def tensor(index: int) -> Tensor:
        if index >= len(tensors):
            raise InvalidFileError(f"there is no tensor number {index}", rule="tensor-index")
        unused.discard(index)
        return tensors[index]

    try:
        with parsing("plain data in the manifest"):
            checkpoint = _checkpoint(manifest, tensor)
    except UsageError as error:  # The model's own check, which counts from the top.
        raise InvalidFileError(error.message, rule="tree-depth") from None
    if unused and manifest.container in (schema.NATIVE, schema.FOLDER):
        keys = quote_names(manifest.tensors[index].key for index in sorted(unused))
        raise InvalidFileError(f"nothing in the manifest uses {keys}", rule="tensor-use")
    # Nothing else would ever read the container's own tensors.
    for index in sorted(unused):
        for _ in tensors[index].chunks():
            pass
    return checkpoint


def _decode(text: bytes, advice: str) -> schema.Manifest:
    """Check a manifest's seal, version and features, and parse it."""
    start = re.match(rb'\{"ckptfmt":(?P<version>[1-9]\d{0,8}),"checksum":"', text)
    if not start or not is_sealed(text, start.end()):
        raise InvalidFileError(f"the manifest is damaged. {advice}", rule="manifest-checksum")
    if not text.startswith(MANIFEST_START):
        raise UnsupportedError(
            f"the file has format version {int(start['version'])}, and this release reads "
            f"version {schema.VERSION}; upgrade ckptfmt",
            rule="version",
        )
    try:
        manifest = strict_json.decode(text, schema.Manifest, "the manifest", "manifest-schema")
    except InvalidFileError:
        # A feature may bring members that we don't know, and is then the better reason.
        preamble = strict_json.decode(text, schema.Preamble, "the manifest", "manifest-schema")
        _check_features(preamble.requires)
        raise
    _check_features(manifest.requires)
    return manifest


def _check_features(required: list[str]) -> None:
    if unknown := [name for name in required if name not in schema.FEATURES]:
        raise UnsupportedError(
            f"the file requires {quote_names(unknown)}, which this release lacks; upgrade ckptfmt",
            rule="features",
        )


def _tensors(
    source: Source, listed: list[schema.TensorEntry], stored: Mapping[str, Tensor | Blob]
) -> list[Tensor]:
    """Match the manifest's entries with what is stored, and return their checked tensors."""
    keys = [entry.key for entry in listed] + [key for entry in listed for key in entry.copies]
    if len(keys) != len(stored) or stored.keys() != set(keys):
        named = unique(((key, None) for key in keys), "tensor key")
        if absent := [key for key in named if key not in stored]:
            raise _mismatch(f"lacks {quote_names(absent)}")
        raise _mismatch(f"also holds {quote_names(key for key in stored if key not in named)}")
    on_damage = partial(_damaged, source.blob, source.name)
    forms: dict[tuple[str, Shape], tuple[DType, Shape, int]] = {}
    tensors = []
    for entry in listed:
        if (form := forms.get((entry.dtype, entry.shape))) is None:
            dtype, shape = form_of(entry)
            form = forms[entry.dtype, entry.shape] = dtype, shape, dtype.nbytes(shape)
        dtype, shape, nbytes = form
        blob = _held(stored, entry.key, dtype, shape, nbytes)
        copies = [_held(stored, key, *form) for key in entry.copies] if entry.copies else ()
        check_digests(entry.xxh3, chunk_count(nbytes), entry.key)
        if source.verify:
            blob = Verified(blob, entry.xxh3, name_of(entry), on_damage, copies)
        tensors.append(Tensor._unchecked(dtype, shape, blob))
    return tensors


def _held(
    stored: Mapping[str, Tensor | Blob], key: str, dtype: DType, shape: Shape, nbytes: int
) -> Blob:
    """Return the bytes under a key, which must fit what the manifest says of them."""
    held = stored[key]
    if isinstance(held, Tensor):
        form = (held._dtype, held._shape)
        if form != (dtype, shape) and form != stand_in(dtype, shape):
            raise _mismatch(f"has {key!r} as {describe(held)}, not {dtype}{list(shape)}")
        held = held._blob
    if held.size != nbytes:
        raise _mismatch(f"has {held.size} bytes for {key!r}, not {nbytes}")
    return held


def name_of(entry: schema.TensorEntry) -> str:
    """Return a stored tensor's flat name, which its key may only approximate."""
    return entry.key if entry.name is None else entry.name


def form_of(entry: schema.TensorEntry) -> tuple[DType, Shape]:
    """Return an entry's dtype and shape, once they are checked."""
    dtype = BY_NAME.get(entry.dtype)
    if dtype is None:
        raise InvalidFileError(
            f"tensor {entry.key!r} has the unknown dtype {entry.dtype!r}", rule="tensor-dtype"
        )
    return dtype, checked_shape(entry.shape, entry.key)


def check_digests(digests: str, chunks: int, key: str | None) -> None:
    """Raise unless each chunk has a digest: of the tensor with this key, or else of a shard."""
    if len(digests) != DIGEST_LENGTH * chunks or digests.strip(_HEX):
        what = "the shard" if key is None else f"tensor {key!r}"
        raise InvalidFileError(f"{what} lacks one digest for each chunk", rule="tensor-digests")


def _damaged(file: Blob, path: str, name: str, offset: int) -> InvalidFileError:
    """Return the error for a bad chunk, unless the file says that it has been overwritten."""
    file.read(0, min(1, file.size))
    return InvalidFileError(
        f"tensor {name!r} is damaged: the chunk at its byte {offset} doesn't match its "
        f"checksum. {IF_EDITED}",
        path=path,
        rule="data-checksum",
        tensor=name,
    )


def _mismatch(difference: str) -> InvalidFileError:
    return InvalidFileError(
        f"the file doesn't match its manifest: it {difference}. {IF_EDITED}", rule="manifest-match"
    )


def _checkpoint(manifest: schema.Manifest, tensor: Callable[[int], Tensor]) -> Checkpoint:
    decoder = Decoder(tensor)

    def weight(entry: schema.WeightEntry) -> tuple[str, Tensor]:
        value = tensor(entry.tensor)
        return entry.name, value._tagged(entry.tags) if entry.tags else value

    optimizers = ((entry.name, _optimizer(entry, decoder)) for entry in manifest.optimizers)
    origin = manifest.origin
    return Checkpoint(
        weights=unique(map(weight, manifest.weights), "weight"),
        kinds={entry.name: entry.kind for entry in manifest.weights if entry.kind},
        optimizers=unique(optimizers, "optimizer"),
        step=manifest.step,
        epoch=manifest.epoch,
        state=decoder.mapping(manifest.state),
        origin=Origin(origin.format, decoder.tree(origin.layout)) if origin else None,
    )


def _optimizer(entry: schema.OptimizerEntry, decoder: Decoder) -> Optimizer:
    def slots_of(listed: schema.SlotsEntry) -> tuple[str, dict[str, Any]]:
        values = ((slot, decoder.tree(node, SLOT_DEPTH)) for slot, node in listed.values)
        return listed.parameter, unique(values, "slot")

    return Optimizer(
        algorithm=entry.algorithm,
        step=entry.step,
        binding=entry.binding,
        roles=unique(entry.roles, "role of slot"),
        variant=decoder.mapping(entry.variant),
        groups=[
            Group(group.parameters, decoder.mapping(group.hyperparameters))
            for group in entry.groups
        ],
        slots=unique(map(slots_of, entry.slots), "parameter"),
        shared=decoder.mapping(entry.shared),
    )


def unique(pairs: Iterable[tuple[str, T]], what: str) -> dict[str, T]:
    """Return pairs as a dict, and refuse a name that comes twice."""
    listed = list(pairs)
    mapping = dict(listed)
    if len(mapping) != len(listed):
        [(name, _)] = Counter(name for name, _ in listed).most_common(1)
        raise InvalidFileError(f"the manifest lists the {what} {name!r} twice", rule="unique-names")
    return mapping
