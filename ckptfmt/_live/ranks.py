"""The processes that save or restore one live run together."""

from dataclasses import replace
from functools import partial

from ckptfmt._files import io
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._native.format import FORMAT as NATIVE
from ckptfmt._native.format import write_folder
from ckptfmt._native.sharing import Sharing
from ckptfmt._storage.output import WriteOptions
from ckptfmt._storage.processes import Processes


class Ranks(Processes):
    """One process alone. A framework's adapter derives the group of several from this."""

    def side_channel(self, owner: object) -> "Ranks":
        """Return the same processes, on a channel for the owner's background thread alone."""
        return self

    def write(
        self,
        checkpoint: Checkpoint,
        path: str,
        *,
        fsync: bool,
        shard: int | None,
        sharing: Sharing | None = None,
    ) -> None:
        """Save natively. `checkpoint` is this rank's view, and `shard` the maximum shard size."""
        format = (
            NATIVE
            if sharing is None
            else replace(NATIVE, write=partial(write_folder, sharing=sharing))
        )
        io.write(checkpoint, path, format, WriteOptions(fsync=fsync, max_shard_size=shard))


ALONE = Ranks()
