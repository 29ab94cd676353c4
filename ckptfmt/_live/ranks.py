"""The processes that save or restore one live run together."""

from ckptfmt._files import io
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._storage.processes import Failure, Processes, account_of, failure_on

__all__ = ["ALONE", "Failure", "Ranks", "account_of", "failure_on"]


class Ranks(Processes):
    """One process alone. A framework's adapter derives the group of several from this."""

    def side_channel(self, owner: object) -> "Ranks":
        """Return the same processes, on a channel for the owner's background thread alone."""
        return self

    def write(self, checkpoint: Checkpoint, path: str, *, fsync: bool, shard: int | None) -> None:
        """Save natively. `checkpoint` is this rank's view, and `shard` the maximum shard size."""
        io.save(checkpoint, path, format="ckptfmt", fsync=fsync, max_shard_size=shard)


ALONE = Ranks()
