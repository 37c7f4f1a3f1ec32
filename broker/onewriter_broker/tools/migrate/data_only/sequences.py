"""Moves each sequence past the ids that were copied. None is moved back."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from onewriter._postgres.sessions.session import Session
from onewriter._postgres.sql.inserts import literal
from onewriter._postgres.sql.lexing import folded
from onewriter_broker.tools.migrate.data_only.matching import Pair
from onewriter_broker.tools.migrate.data_only.staging import Stage
from onewriter_broker.tools.migrate.findings import Findings, Level
from onewriter_broker.tools.migrate.source import Source

# A sequence serves the column that owns it, and any whose default draws from it.
_SEQUENCES = """
WITH served(sequence, relation, number) AS (
    SELECT objid, refobjid, refobjsubid FROM pg_depend
     WHERE classid = 'pg_class'::regclass AND refclassid = classid AND deptype IN ('a', 'i')
     UNION
    SELECT refobjid, adrelid, adnum FROM pg_depend JOIN pg_attrdef d ON d.oid = objid
     WHERE classid = 'pg_attrdef'::regclass AND refclassid = 'pg_class'::regclass)
SELECT c.oid::regclass::text, relname, seqincrement > 0, seqmin, seqmax,
       CASE WHEN has_sequence_privilege(c.oid, 'SELECT, USAGE')
            THEN coalesce(pg_sequence_last_value(c.oid), seqstart - sign(seqincrement)::numeric)
            END,
       has_sequence_privilege(c.oid, 'SELECT'), has_sequence_privilege(c.oid, 'UPDATE'),
       pg_has_role(relowner, 'USAGE'), relation, attname
  FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid
  LEFT JOIN served ON sequence = c.oid
  LEFT JOIN pg_attribute ON attrelid = relation AND attnum = number
 WHERE relpersistence <> 't' AND (relation IS NOT NULL OR pg_table_is_visible(c.oid)) ORDER BY 1
"""
_WHOLE = "int2", "int4", "int8", "numeric"


class _Sequence(NamedTuple):
    name: str
    plain: str
    rises: bool
    lowest: int
    highest: int
    position: int | None  # None if we may not even use it
    may_read: bool
    may_move: bool
    owned: bool


class Sequences:
    def __init__(self, session: Session, source: Source, findings: Findings) -> None:
        self._session, self._source, self._findings = session, source, findings

    def moves(self, stages: list[Stage]) -> list[str]:
        """`setval` outlasts a rollback unless it follows a RESTART, which is for the owner only."""
        moves = []
        for sequence, columns in self._with_columns(stages).items():
            ends = [end for each in columns if (end := self._end_of(sequence, *each)) is not None]
            if ends and self._must_move(sequence, end := (max if sequence.rises else min)(ends)):
                restart = f"ALTER SEQUENCE {sequence.name} RESTART; " * sequence.owned
                moves.append(f"{restart}SELECT setval({literal(sequence.name)}, {end})")
        return moves

    def _with_columns(self, stages: list[Stage]) -> dict[_Sequence, list[tuple[Stage, Pair]]]:
        copied = {(s.load.target.oid, p.target.plain): (s, p) for s in stages for p in s.load.pairs}
        served: dict[_Sequence, list[tuple[Stage, Pair]]] = {}
        free = []
        for *facts, table, column in self._session.run(_SEQUENCES):
            if table is None:
                free.append(_Sequence(*facts))
            elif found := copied.pop((table, column), None):
                served.setdefault(_Sequence(*facts), []).append(found)
        keys = [(s, pair) for s, pair in copied.values() if pair.source is s.load.table.numbered]
        for sequence in free if keys else ():
            served[sequence] = list(self._keys_named_like(sequence, keys))
        return served

    def _keys_named_like(
        self, sequence: _Sequence, keys: list[tuple[Stage, Pair]]
    ) -> Iterator[tuple[Stage, Pair]]:
        """SQLAlchemy's `Sequence` is tied to its column only in the program, and by its name."""
        subject, found = f"sequence {sequence.plain}", False
        for stage, pair in keys:
            words = {"", "seq", "sequence", "id", folded(pair.target.plain)}
            stem = "_".join(w for w in re.split("[_.]", folded(sequence.plain)) if w not in words)
            if stem and folded(stage.load.target.plain).startswith(stem.removesuffix("y")):
                text = f"no column owns it; its name suggests {pair.converter.column.subject}"
                self._findings.add(Level.READ, subject, text)
                found = True
                yield stage, pair
        if not found:
            text = "no column owns it, so it isn't moved; if ids are drawn from it, setval() it"
            self._findings.add(Level.THEIRS, subject, text)

    def _end_of(self, sequence: _Sequence, stage: Stage, pair: Pair) -> int | None:
        if pair.target.type.name not in _WHOLE:
            text = f"it isn't moved, as {pair.converter.column.subject} isn't a number; setval() it"
            self._findings.add(Level.THEIRS, f"sequence {sequence.plain}", text)
            return None
        last = f"{'max' if sequence.rises else 'min'}({pair.target.name})"
        [(end,)] = self._session.run(f"SELECT {last} FROM {stage.name}")
        if sequence.rises and pair.source is stage.load.table.numbered:
            return self._source.highest_id(stage.load.table) or end
        return None if end is None else int(end)

    def _must_move(self, sequence: _Sequence, end: int) -> bool:
        subject, position = f"sequence {sequence.plain}", sequence.position
        if sequence.may_read:  # only the sequence itself shows a RESTART WITH
            [(last, was_given)] = self._session.run(
                f"SELECT last_value, is_called FROM {sequence.name}"
            )
            position = last if was_given else last - (1 if sequence.rises else -1)
        if position is not None and (end <= position if sequence.rises else end >= position):
            return False
        if position is None or not sequence.may_move:
            self._findings.stops(subject, "moving it past the data needs USAGE and UPDATE on it")
        elif not sequence.lowest <= end <= sequence.highest:
            self._findings.stops(subject, f"it can't reach {end}, the source's last id")
        return True
