"""What the rows of one run share."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from benchmarks.workload import Workload

T = TypeVar("T")


@dataclass
class Setting:
    folder: Path
    scale: float
    rounds: int
    with_peers: bool

    @cached_property
    def run(self) -> Workload:
        return Workload(self.scale)

    def peers(self, peers: Mapping[str, T]) -> Mapping[str, T]:
        """The contestants besides us and the baseline, if they take part."""
        return peers if self.with_peers else {}
