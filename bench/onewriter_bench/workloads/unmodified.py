"""Programs written for `sqlite3`, run plainly and on the drop-in."""

from onewriter_bench.audit import require_same
from onewriter_bench.contenders.brokered import DropIn
from onewriter_bench.contenders.direct import Direct
from onewriter_bench.contenders.interface import SqlSession
from onewriter_bench.meter import Ack
from onewriter_bench.workloads.claims import InteractiveClaims
from onewriter_bench.workloads.interface import Part, Workload

_ROWS = 100_000


class ForwardedClaims(InteractiveClaims):
    name = "forwarding"
    contenders = (Direct(), DropIn("needed"))
    servers = ()
    bounds = ()


class BorrowedClaims(ForwardedClaims):
    name = "borrowing"
    contenders = (Direct(), DropIn("always"))


class BulkLoad(Workload[SqlSession]):
    """One write is a transaction of many single INSERTs."""

    name = "bulk"
    contenders = (Direct(), DropIn("needed"))

    def processes(self, clients: int) -> int:
        return 1

    def prepare(self, session: SqlSession) -> None:
        session.execute("CREATE TABLE loaded(load INTEGER, number INTEGER, body TEXT)")

    def part(self, session: SqlSession, client: int, clients: int) -> Part:
        def load(sequence: int) -> Ack:
            with session.transaction() as tx:
                for number in range(_ROWS):
                    tx.execute("INSERT INTO loaded VALUES (?, ?, 'a row')", (sequence, number))
            return sequence, _ROWS, sum(range(_ROWS))

        return lambda meter: meter.repeat(load)

    def check(self, session: SqlSession, acks: list[Ack]) -> None:
        query = "SELECT load, count(*), sum(number) FROM loaded GROUP BY load"
        require_same("loads", acks, session.query(query))
