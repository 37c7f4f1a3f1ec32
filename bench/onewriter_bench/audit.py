"""Compares what a store holds with what its clients were told."""

from collections import Counter
from collections.abc import Iterable, Sequence

from onewriter_bench.failure import BenchError
from onewriter_bench.meter import Ack


def require_same(what: str, expected: Iterable[Ack], stored: Iterable[Sequence[object]]) -> None:
    """Fail unless both hold the same rows, each as often. Order doesn't matter."""
    wanted, found = Counter(expected), Counter(map(tuple, stored))
    if wanted.items() == found.items():
        return
    differences = [
        f"{rows.total()} {kind}, such as {next(iter(rows))}"
        for kind, rows in (("missing", wanted - found), ("unexpected", found - wanted))
        if rows
    ]
    raise BenchError(f"the {what} differ from what was acknowledged: {'; '.join(differences)}")
