"""Keeps one row of a query from filling the memory, since it can be measured only once it is built.

SQLite limits each value, and not their sum. So each column is first limited to its share. A
query that has a longer value than that is measured a column at a time, and run again if it fits.
"""

import apsw

from onewriter._protocol import wire

WIDEST = 128 << 20
"""The bytes of a row that is built without being measured first."""


def fits(db: apsw.Connection, sql: str, row: wire.Row, columns: int, room: int) -> bool:
    names = [f"c{number}" for number in range(columns)]
    query, nothing = sql.removesuffix(";"), ", ".join(f"NULL AS {name}" for name in names)
    for name in names:
        size = f"SELECT max(octet_length({name})) FROM"
        try:  # SQLite leaves out the unused columns of a subquery
            measuring = f"{size} (SELECT {nothing} WHERE 0 UNION ALL {query}\n)"
            room -= db.execute(measuring, row, can_cache=False).get or 0
        except apsw.SQLError:  # it has a WITH or an ORDER BY of its own
            measuring = f"WITH _wide({', '.join(names)}) AS ({query}\n) {size} _wide"
            room -= db.execute(measuring, row, can_cache=False).get or 0
        if room < 0:
            return False
    return True
