"""Whether a connection's next transaction borrows from its start, because its last ones had to.

A transaction that moves does its work twice. So where one after another moves, ever more of the
next ones are not forwarded at all. One that is forwarded to its end starts the count anew.
"""

from onewriter.sqlite3._local.settings import Need

BULK_LOAD = Need("it is making a bulk load", strict=False)

_LONGEST_RUN = 63


class Forecast:
    def __init__(self) -> None:
        self.need: Need | None = None
        self._run = 0  # how many will borrow after the next move
        self._left = 0  # of those that borrow now, with the open one

    def moved(self, need: Need) -> None:
        self.need, self._left = Need(need.reason, strict=False), 1 + self._run
        self._run = min(2 * self._run + 1, _LONGEST_RUN)

    def ended_forwarded(self) -> None:
        self._run = 0

    def ended_borrowing(self, *, was_bulk: bool) -> None:
        self._left = max(self._left - 1, 0)
        if not self._left:
            self.need = BULK_LOAD if was_bulk else None
