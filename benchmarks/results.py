"""Samples as ratios, and those as a Markdown table."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.timing import Sample

OURS = "ckptfmt"
TEN_TIMES = "10 times our"


@dataclass(frozen=True)
class Result:
    """One line of the table.

    Attributes:
        samples: contestant → a sample from each round; it has `OURS` and the baseline.
        target: the most that our ratio may be.
        most_megabytes: the most that our peak may be.
    """

    job: str
    samples: Mapping[str, Sequence[Sample]]
    baseline: str
    target: float | None = None
    most_megabytes: float | None = None

    @property
    def peers(self) -> list[str]:
        return [name for name in self.samples if name not in (OURS, self.baseline)]

    @property
    def is_growth(self) -> bool:
        """Whether the baseline is our own time for a tenth of the work."""
        return self.baseline.startswith(TEN_TIMES)

    def seconds(self, name: str) -> float:
        return median(sample.seconds for sample in self.samples[name])

    def megabytes(self, name: str) -> float:
        return max(sample.megabytes or 0 for sample in self.samples[name])

    def ratio(self, name: str = OURS) -> float:
        return self.seconds(name) / self.seconds(self.baseline)

    @property
    def spread(self) -> tuple[float, float]:
        """Our lowest and highest ratio within one round."""
        rounds = zip(self.samples[OURS], self.samples[self.baseline], strict=True)
        ratios = [sample.seconds / baseline.seconds for sample, baseline in rounds]
        return min(ratios), max(ratios)

    @property
    def is_met(self) -> bool:
        fits = self.most_megabytes is None or self.megabytes(OURS) <= self.most_megabytes
        return fits and (self.target is None or self.ratio() <= self.target)


def fastest(samples: Mapping[str, Sequence[Sample]]) -> str:
    """Return the contestant other than us that took the least time."""
    rivals = [name for name in samples if name != OURS]
    return min(rivals, key=lambda name: median(sample.seconds for sample in samples[name]))


def heading() -> str:
    return _heading("Job", "ckptfmt", "Baseline", "Ratio (range)", "Others' ratios")


def row(result: Result) -> str:
    def peak(name: str) -> str:
        return f" in {result.megabytes(name):,.0f} MB" if result.most_megabytes else ""

    def cost(name: str) -> str:
        return f"{result.seconds(name) * 1000:,.0f} ms{peak(name)}"

    low, high = result.spread
    return _line(
        result.job,
        cost(OURS),
        f"{result.baseline}, {cost(result.baseline)}",
        f"**{result.ratio():.2f}** ({low:.2f} to {high:.2f})",
        ", ".join(f"{name} {result.ratio(name):.2f}{peak(name)}" for name in result.peers),
    )


def verdicts(results: Iterable[Result]) -> str:
    """Return a table of the targets, and whether each is met."""
    lines = [_heading("Job", "Target", "Met")]
    for result in results:
        if result.target is not None:
            memory = f" in {result.most_megabytes} MB" if result.most_megabytes else ""
            is_met = "yes" if result.is_met else "no"
            lines.append(_line(result.job, f"≤ {result.target}{memory}", is_met))
    return "\n".join(lines)


def _heading(*titles: str) -> str:
    return f"{_line(*titles)}\n|{'---|' * len(titles)}"


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
