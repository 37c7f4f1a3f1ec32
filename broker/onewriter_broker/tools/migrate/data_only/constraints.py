"""Finds the staged rows that the real tables would refuse, so that the plan can name them.

A constraint on a column that the server fills can't be tried here. The INSERT enforces that one.
"""

import json
import sqlite3
from collections.abc import Iterator

from onewriter._postgres.sessions.errors import state_of
from onewriter._postgres.sessions.session import Session
from onewriter._postgres.sql.inserts import literal
from onewriter._protocol.scanning import quoted
from onewriter_broker.tools.migrate.data_only.existing import Column, ForeignKey
from onewriter_broker.tools.migrate.data_only.staging import LABEL, Stage
from onewriter_broker.tools.migrate.findings import Findings
from onewriter_broker.tools.migrate.source import Source

_CHECKS = """
SELECT conname, pg_get_expr(conbin, conrelid) FROM pg_constraint
 WHERE conrelid = {} AND contype = 'c' ORDER BY 1
"""
_UNIQUE = """
SELECT indexrelid::regclass::text, coalesce(pg_get_expr(indpred, indrelid), 'true'),
       to_json(ARRAY(SELECT pg_get_indexdef(indexrelid, n, false)
                       FROM generate_series(1, indnkeyatts) n)),
       to_jsonb(i) ->> 'indnullsnotdistinct' = 'true'
  FROM pg_index i WHERE indrelid = {} AND indisunique ORDER BY 1
"""
_ACCEPTS = """
BEGIN
    DECLARE stored {type} := CAST($1 AS {unsized}); BEGIN RETURN true; END;
EXCEPTION WHEN data_exception OR integrity_constraint_violation OR syntax_error THEN RETURN false;
END
"""
_CANNOT_BE_TRIED = "42"  # the class of a missing column, and of a missing right
_DATA_ERRORS = "22", "23", "P0"


class Constraints:
    def __init__(self, session: Session, source: Source, findings: Findings) -> None:
        self._session, self._source, self._findings = session, source, findings

    def check_values(self, stage: Stage) -> None:
        table = stage.load.table
        for column, target, converter in stage.load.pairs:
            subject = converter.column.subject
            if target.not_null:
                nulls = self._source.find(table, f"WHERE {quoted(column.name)} IS NULL")
                if nulls.count:
                    self._findings.stops(subject, f"it is NOT NULL there, and NULL in {nulls}")
            if (target.is_domain or not converter.is_known) and not converter.refusals:
                accepts = self._create_type_check(stage, target, converter.copy_type)
                clauses = f"{stage.name} ours WHERE NOT {accepts}({target.name})"
                lead, tail = f"{target.type.shown} can't hold ", ": PostgreSQL refuses the value"
                stage.is_valid &= self._try(stage, subject, clauses, lead, tail)
                self._session.run(f"DROP FUNCTION {accepts}")

    def check_rows(self, stage: Stage) -> None:
        subject = f"table {stage.load.table.name}"
        for clauses, lead in self._rules(stage):
            self._try(stage, subject, clauses, lead)

    def check_parents(self, stage: Stage, key: ForeignKey, parent: Stage | None) -> None:
        """A parent that isn't in the plan keeps the rows that it has."""
        pairs = zip(key.columns, key.parent_columns, strict=True)
        joined = " AND ".join(f"parent.{theirs} = ours.{ours}" for ours, theirs in pairs)
        given = " AND ".join(f"ours.{column} IS NOT NULL" for column in key.columns)
        parents = f"SELECT FROM {parent.as_stored() if parent else key.parent_name} parent"
        self._try(
            stage,
            f"{stage.load.table.name}.{', '.join(column.strip(chr(34)) for column in key.columns)}",
            f"{stage.as_stored()} ours WHERE {given} AND NOT EXISTS ({parents} WHERE {joined})",
            f"there is no parent in {key.parent_name} for ",
            f", which the foreign key {key.name} requires",
        )

    def _rules(self, stage: Stage) -> Iterator[tuple[str, str]]:
        rows, oid = f"{stage.as_stored()} ours", stage.load.target.oid
        for name, condition in self._session.run(_CHECKS.format(oid)):
            yield f"{rows} WHERE NOT ({condition})", f"the check {name}, {condition}, is false for "
        for name, condition, listed, nulls_clash in self._session.run(_UNIQUE.format(oid)):
            key = ", ".join(parts := json.loads(listed))
            given = [f"NOT ({part}) IS NULL" for part in parts if not nulls_clash]
            counted = (
                f"SELECT {LABEL}, count(*) OVER (PARTITION BY {key}) AS alike"
                f" FROM {rows} WHERE {' AND '.join([f'({condition})', *given])}"
            )
            yield f"({counted}) ours WHERE alike > 1", f"the key {name}, ({key}), isn't unique in "

    def _create_type_check(self, stage: Stage, column: Column, copy_type: str) -> str:
        """Makes a function that tells whether the column's type takes a value, and names it."""
        body = _ACCEPTS.format(type=column.type.shown, unsized=column.unsized)
        name = f"{stage.name}_accepts"
        self._session.run(
            f"CREATE FUNCTION {name}({copy_type}) RETURNS boolean LANGUAGE plpgsql"
            f" AS {literal(body)}"
        )
        return name

    def _try(self, stage: Stage, subject: str, clauses: str, lead: str, tail: str = "") -> bool:
        """Whether no row was found."""
        before = self._findings.in_the_way
        self._session.run("SAVEPOINT attempt")
        try:
            if (found := stage.find(clauses)).count:
                self._findings.stops(subject, f"{lead}{found}{tail}")
        except sqlite3.Error as error:
            if state_of(error).startswith(_DATA_ERRORS):
                self._findings.stops(subject, f"{lead}some rows{tail} ({error})")
            elif not state_of(error).startswith(_CANNOT_BE_TRIED):
                raise
        self._session.run("ROLLBACK TO attempt; RELEASE attempt")
        return self._findings.in_the_way == before
