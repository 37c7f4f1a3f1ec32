"""Text from standard input, in whichever encoding an editor or PowerShell saved it."""

import codecs
import io
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

_CHUNK = 1 << 20
# A bad byte becomes what no encoder accepts, so that the lines before its own are still read.
_MARK_BAD = "onewriter.mark"
codecs.register_error(_MARK_BAD, lambda error: ("\udcff", getattr(error, "end", 0)))

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def encoding_of(start: bytes) -> str:
    """From the first four bytes. SQL and JSON start in ASCII, so a zero byte tells of UTF-16."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if start[1:2] == b"\0":
        return "utf-16-le"
    return "utf-16-be" if start[:1] == b"\0" else "utf-8-sig"


def arriving_lines(source: BinaryIO) -> Iterator[list[str]]:
    """Whole lines without their endings, as many at a time as have come."""
    chunk = b""
    while not _tells_encoding(chunk) and (more := os.read(source.fileno(), _CHUNK)):
        chunk += more
    decoder = codecs.getincrementaldecoder(encoding_of(chunk))(_MARK_BAD)
    text = io.IncrementalNewlineDecoder(decoder, translate=True)
    unfinished: list[str] = []
    while chunk:
        *lines, rest = text.decode(chunk).split("\n")
        if lines:
            lines[0] = "".join([*unfinished, lines[0]])
            unfinished = []
            yield lines
        unfinished.append(rest)
        chunk = os.read(source.fileno(), _CHUNK)
    yield "".join([*unfinished, text.decode(b"", final=True)]).split("\n")


def size_of(source: BinaryIO) -> int | None:
    status = os.fstat(source.fileno())
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def _tells_encoding(start: bytes) -> bool:
    return len(start) >= 4 or (len(start) >= 2 and start.isascii())
