"""What a statement does, read from the program that SQLite has compiled for it.

The program shows what the text doesn't: what its views, triggers, defaults, checks and indexes do.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from onewriter._protocol import scanning

Instruction = tuple[int, str, int, int, int, Any, int, Any]

LITERAL = 0
"""Among the numbers of parameters, a float that is in the statement or in a REAL column."""

_UNKNOWN = -1  # and a value that may be a float: one that is computed, or from no TEXT column

TextColumns = Callable[[int], set[int]]
"""The positions of the columns with TEXT affinity, in the table or index at this root page."""

_CALLS = frozenset(("Function", "PureFunc", "AggStep", "AggStep1", "AggInverse"))
_VIRTUAL = frozenset(("VOpen", "VUpdate", "VCreate"))
_ARITHMETIC = frozenset(("Add", "Subtract", "Multiply", "Divide", "Remainder"))
_COMPARISONS = frozenset(("Eq", "Ne", "Lt", "Le", "Gt", "Ge"))
_PASSING_ON = frozenset(("abs", "max", "min", "nullif"))
_GIVING_FLOATS = frozenset(("exp", "julianday", "ln", "log", "pow", "power", "round", "sqrt"))
_TEXT, _NUMERIC, _REAL, _AFFINITY_BITS = "B", "C", "E", 0x47
_TAKING_TEXT = re.compile(
    r"(hex|instr|length|lower|[lr]?trim|quote|replace|substr|unicode|upper)\("
)
_VARYING = scanning.CLOCK_FUNCTIONS | {"random", "randomblob"}
_COLLATION = re.compile("NOCASE|RTRIM")


class Bytecode:
    def __init__(self, program: Sequence[Instruction], text_columns: TextColumns) -> None:
        self.functions = {step[5].partition("(")[0] for step in program if step[1] in _CALLS}
        self.varies = not self.functions.isdisjoint(_VARYING)
        self.unportable = min(self.functions - scanning.PORTABLE_FUNCTIONS, default="")
        self.has_coroutine = any(step[1] == "InitCoroutine" for step in program)
        self.collations = {
            name.lower()
            for step in program
            if step[1] != "String8"
            for name in _COLLATION.findall(step[5] or "")
        }
        self.virtual = any(step[1] in _VIRTUAL for step in program)
        records = (step[5] or "" for step in program if step[1] in ("Affinity", "MakeRecord"))
        self.starts_with_real = any(affinities.startswith(_REAL) for affinities in records)
        flows = [_FloatFlow(part, text_columns) for part in _subprograms(program)]
        # The numbers of the parameters that become text, and perhaps `LITERAL`.
        self.made_text = {source for flow in flows for source in flow.made_text}
        self.maybe_made_text = {source for flow in flows for source in flow.maybe_made_text}
        if _UNKNOWN in self.made_text | self.maybe_made_text:
            self.made_text.discard(_UNKNOWN)
            self.maybe_made_text = {LITERAL}


def _subprograms(program: Sequence[Instruction]) -> Iterator[Sequence[Instruction]]:
    """Each trigger has a program, and registers, of its own."""
    starts = [place for place, step in enumerate(program) if step[0] == 0]
    return (program[start:end] for start, end in zip(starts, [*starts[1:], None], strict=False))


class _FloatFlow:
    """Follows each value from register to register, and through scratch tables."""

    def __init__(self, program: Sequence[Instruction], text_columns: TextColumns) -> None:
        opened = (step for step in program if step[1] in ("OpenRead", "OpenWrite", "ReopenIdx"))
        self._text = {step[2]: text_columns(step[3]) for step in opened}
        self.made_text: set[int] = set()
        self.maybe_made_text: set[int] = set()
        self._holds: defaultdict[int, set[int]] = defaultdict(set)
        self._joining: defaultdict[int, list[tuple[int, set[int]]]] = defaultdict(list)
        self._previous = program[0]
        self._records: dict[int, list[set[int]]] = {}
        self._stored: defaultdict[tuple[int, int], set[int]] = defaultdict(set)
        self._scratch = {step[2] for step in program if step[1] in ("OpenEphemeral", "SorterOpen")}
        for _ in range(2):  # constants are loaded by the program's last instructions
            for step in program:
                for register, sources in self._joining.pop(step[0], ()):
                    self._holds[register] = self._holds[register] | sources
                self._look_for_text(step)
                self._follow(step)
                self._note_jump(step)

    def _look_for_text(self, step: Instruction) -> None:
        holds, (_, opcode, p1, p2, p3, p4, p5, _) = self._holds, step
        if opcode in ("Function", "PureFunc") and _TAKING_TEXT.match(p4):
            self.made_text |= holds[p2]
        elif opcode == "Concat":
            self.made_text |= holds[p1] | holds[p2]
        elif opcode == "Cast" and p2 <= ord(_TEXT):
            self.made_text |= holds[p1]
        elif opcode in _COMPARISONS and p5 & _AFFINITY_BITS == ord(_TEXT):
            self.made_text |= holds[p1] | holds[p3]
        elif opcode in ("Affinity", "MakeRecord"):
            for offset, affinity in enumerate(p4 or ""):
                self.made_text |= holds[p1 + offset] if affinity == _TEXT else set()
        elif opcode == "TypeCheck":  # a STRICT table's types aren't listed
            self.maybe_made_text.update(*(holds[p1 + offset] for offset in range(p2)))

    def _note_jump(self, step: Instruction) -> None:
        """Each branch of a CASE or a `coalesce` fills one register, and jumps past the others."""
        (_, opcode, p1, p2, *_), previous, self._previous = step, self._previous, step
        if opcode in ("Goto", "NotNull"):
            filled = (p1,) if opcode == "NotNull" else previous[2:5]
            self._joining[p2] += [(register, self._holds[register]) for register in filled]

    def _follow(self, step: Instruction) -> None:
        holds, (_, opcode, p1, p2, p3, p4, _, _) = self._holds, step
        if opcode == "Variable":
            holds[p2] = {p1}
        elif opcode in ("Real", "RealAffinity"):
            holds[p2 if opcode == "Real" else p1] = {LITERAL}
        elif opcode in ("Copy", "SCopy", "Move"):
            for offset in range(p3 + (opcode != "Move")):
                holds[p2 + offset] = holds[p2 + offset] | holds[p1 + offset]
        elif opcode in _ARITHMETIC:
            holds[p3] = holds[p1] | holds[p2] | {_UNKNOWN}
        elif opcode == "Cast":
            holds[p1] = {_UNKNOWN} if chr(p2) in (_NUMERIC, _REAL) else set()
        elif opcode in ("Param", "AggFinal", "AggValue"):
            holds[{"Param": p2, "AggFinal": p1, "AggValue": p3}[opcode]] = {_UNKNOWN}
        elif opcode in ("Function", "PureFunc"):
            name = p4.partition("(")[0]
            holds[p3] = holds[p2] | holds[p2 + 1] if name in _PASSING_ON else set()
            holds[p3] |= {LITERAL} if name in _GIVING_FLOATS else set()
        elif opcode == "MakeRecord":
            self._records[p3] = [holds[p1 + offset] for offset in range(p2)]
        elif opcode in ("Insert", "IdxInsert", "SorterInsert") and p1 in self._scratch:
            for column, sources in enumerate(self._records.get(p2, ())):
                self._stored[p1, column] |= sources
        elif opcode == "Column" and p1 in self._scratch:
            holds[p3] = set(self._stored[p1, p2])
        elif opcode == "Column":
            holds[p3] = set() if p2 in self._text.get(p1, ()) else {_UNKNOWN}
