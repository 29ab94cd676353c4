"""A save of stable-baselines3: the folder in its zip archive, which is unpacked like any other."""

from ckptfmt._storage.format import Format, deferred

FORMAT = Format(
    name="sb3",
    suffixes=(),
    summary="stable-baselines3's zip archive, with all of its optimizers",
    detect=lambda source: {"data", "policy.pth"} <= set(source.listing()),
    read=deferred(f"{__name__}._reader", "read"),
)
