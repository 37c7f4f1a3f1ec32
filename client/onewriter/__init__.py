"""Many processes, one SQLite file, one writer.

Writes go to a broker, which owns the only write connection; reads open the file directly.
"""

from onewriter._appending import append, append_many
from onewriter._connection import Connection, Pending, connect
from onewriter._copying import mirror, snapshot
from onewriter._errors import (
    Busy,
    Conflict,
    Error,
    LimitExceeded,
    OutcomeUnknown,
    Quarantined,
    Unavailable,
)
from onewriter._readers import View
from onewriter._statements import Result, Statement
from onewriter._transaction import Transaction
from onewriter._version import __version__

__all__ = [
    "Busy",
    "Conflict",
    "Connection",
    "Error",
    "LimitExceeded",
    "OutcomeUnknown",
    "Pending",
    "Quarantined",
    "Result",
    "Statement",
    "Transaction",
    "Unavailable",
    "View",
    "__version__",
    "append",
    "append_many",
    "connect",
    "mirror",
    "snapshot",
]
