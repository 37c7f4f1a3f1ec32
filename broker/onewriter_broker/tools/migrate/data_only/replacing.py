"""Checks that a table can be filled: the role's privileges, its lock, and its existing rows."""

import sqlite3

from onewriter._postgres.sessions.errors import state_of
from onewriter._postgres.sessions.session import Session
from onewriter_broker.tools.migrate.data_only.existing import ForeignKey
from onewriter_broker.tools.migrate.data_only.matching import Load
from onewriter_broker.tools.migrate.findings import Choices, Findings, in_rows

_NO_RIGHT = "42501"


def inspect(session: Session, load: Load, choices: Choices, findings: Findings, lock: bool) -> None:
    """With `lock`, others can go on reading the table, and its rows stay as they were counted."""
    target, subject = load.target, f"table {load.target.plain}"
    if target.hides_rows:
        findings.stops(subject, "row security applies to this role; connect as an exempt role")
        return
    if lock and {"UPDATE", "DELETE"}.intersection(target.rights):  # LOCK takes one of these
        try:
            session.run(f"LOCK {target.alone} IN EXCLUSIVE MODE")
        except sqlite3.Error as error:
            error.args = (f"{error}; stop the programs that write to {subject} there",)
            raise
    if "SELECT" in target.rights:
        [(load.old_rows,)] = session.run(f"SELECT count(*) FROM {target.alone}")
    needed = ["SELECT", "INSERT", *["DELETE"] * bool(load.old_rows and choices.replace_rows)]
    if lacking := [right for right in needed if right not in target.rights]:
        findings.stops(subject, f"this role lacks {' and '.join(lacking)} on it")
    if load.old_rows and choices.replace_rows:
        findings.changed(subject, f"the {in_rows(load.old_rows)} that it has now would be deleted")
    elif load.old_rows:
        ways = "delete them with --replace-rows, or keep them and --skip the table"
        findings.stops(subject, f"it has {in_rows(load.old_rows)} already; {ways}")


def check_outside_references(session: Session, key: ForeignKey, findings: Findings) -> None:
    """The key leads from a table outside the plan to one whose rows would go.

    Its rows would be deleted or changed with those, or be left pointing at others of the same ids.
    """
    given = " AND ".join(f"{column} IS NOT NULL" for column in key.columns)
    session.run("SAVEPOINT attempt; SET LOCAL row_security = off")
    try:
        [(count,)] = session.run(f"SELECT count(*) FROM {key.child_name} WHERE {given}")
        problem = f"refers to them in {in_rows(count)}" if count else None
    except sqlite3.Error as error:
        if state_of(error) != _NO_RIGHT:
            raise
        problem = "may refer to them, and this role can't read it"
    session.run("ROLLBACK TO attempt; RELEASE attempt")
    if problem:
        findings.stops(
            f"table {key.parent_name}",
            f"its rows can't be replaced, as {key.child_name}, which isn't in the plan, {problem}"
            f" (the foreign key {key.name}); empty that table, or --skip this one",
        )
