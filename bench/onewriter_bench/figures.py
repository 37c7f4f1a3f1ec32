"""From clients' tallies to the figures of a run, and from repeated runs to their medians."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from statistics import median

from onewriter_bench.meter import Tally


@dataclass(frozen=True)
class Waits:
    p50_ms: float
    p99_ms: float
    worst_ms: float


@dataclass(frozen=True)
class Figures:
    writes: int
    seconds: float
    writes_per_second: float
    # Without the late answers and their time, to show how much those weigh.
    writes_per_second_in_window: float
    waits: Waits
    # The least-served writer's count of writes, over the mean of all writers.
    least_share: float
    errors: int
    first_error: str | None
    # Only where some clients just read.
    read_waits: Waits | None
    # The broker's peak resident memory in each tenth of the run.
    broker_mb: list[float] = field(default_factory=list)


def figures_of(tallies: Sequence[Tally], window: float) -> Figures:
    writers = [tally for tally in tallies if tally.writer]
    readers = [tally for tally in tallies if not tally.writer]
    counts = [len(tally.acks) for tally in writers]
    writes = sum(counts)
    # Up to the last answer, however long after the window it came.
    seconds = max(tally.elapsed for tally in writers)
    return Figures(
        writes=writes,
        seconds=seconds,
        writes_per_second=writes / seconds,
        writes_per_second_in_window=sum(tally.acks_in_window for tally in writers) / window,
        waits=_waits_of(writers),
        least_share=min(counts) * len(counts) / writes if writes else 0.0,
        errors=sum(len(tally.error_waits) for tally in tallies),
        first_error=_first(tally.first_error for tally in tallies),
        read_waits=_waits_of(readers) if readers else None,
    )


def median_figures(runs: Sequence[Figures]) -> Figures:
    """Each figure's median. The counts and `seconds` are totals, and memory is the worst run's."""
    read_waits = [run.read_waits for run in runs if run.read_waits]
    return Figures(
        writes=sum(run.writes for run in runs),
        seconds=sum(run.seconds for run in runs),
        writes_per_second=median(run.writes_per_second for run in runs),
        writes_per_second_in_window=median(run.writes_per_second_in_window for run in runs),
        waits=_median_waits([run.waits for run in runs]),
        least_share=median(run.least_share for run in runs),
        errors=sum(run.errors for run in runs),
        first_error=_first(run.first_error for run in runs),
        read_waits=_median_waits(read_waits) if read_waits else None,
        broker_mb=max((run.broker_mb for run in runs), key=lambda peaks: max(peaks, default=0)),
    )


def _waits_of(tallies: Sequence[Tally]) -> Waits:
    ordered = sorted(
        chain.from_iterable(
            chain(tally.write_waits, tally.read_waits, tally.error_waits) for tally in tallies
        )
    )
    ranks = (math.ceil(len(ordered) * percent / 100) for percent in (50, 99, 100))
    return Waits(*(ordered[rank - 1] * 1000 for rank in ranks))


def _median_waits(runs: Sequence[Waits]) -> Waits:
    return Waits(
        median(run.p50_ms for run in runs),
        median(run.p99_ms for run in runs),
        median(run.worst_ms for run in runs),
    )


def _first(errors: Iterable[str | None]) -> str | None:
    return next(filter(None, errors), None)
