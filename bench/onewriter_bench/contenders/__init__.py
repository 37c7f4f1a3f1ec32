"""The ways of writing that are compared."""

from onewriter_bench.contenders.brokered import Brokered
from onewriter_bench.contenders.direct import Direct
from onewriter_bench.contenders.interface import Contender, SqlSession

# Every SQL workload runs on each of these. The first is the baseline of the ratios.
SQL_CONTENDERS: tuple[Contender[SqlSession], ...] = (Direct(), Brokered())
