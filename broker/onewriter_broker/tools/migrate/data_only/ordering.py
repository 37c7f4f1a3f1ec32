"""An order of INSERTs in which every foreign key holds, with no constraint switched off.

PostgreSQL checks a foreign key at the end of a statement. So tables that refer to each other in a
circle are filled by one statement, which needs no right beyond INSERT.
"""

from collections.abc import Iterator, Mapping


def groups(parents: Mapping[int, set[int]]) -> Iterator[list[int]]:
    """Parents come first, and the tables of a circle come together."""
    needs = {table: _ancestors(table, parents) for table in parents}
    done: set[int] = set()
    for table in sorted(needs, key=lambda table: len(needs[table])):
        if table not in done:
            yield sorted(needs[table] - done)
            done |= needs[table]


def as_one(statements: list[str]) -> str:
    *first, last = statements
    steps = ", ".join(f"step{number} AS ({sql})" for number, sql in enumerate(first, 1))
    return f"WITH {steps} {last}" if first else last


def _ancestors(table: int, parents: Mapping[int, set[int]]) -> set[int]:
    """With the table itself."""
    found, waiting = {table}, [table]
    while waiting:
        new = parents[waiting.pop()] - found
        found |= new
        waiting += new
    return found
