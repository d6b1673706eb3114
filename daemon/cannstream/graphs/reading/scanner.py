"""A window that moves over a file, so that no more than a chunk of it is in memory."""

import hashlib
import re
from typing import BinaryIO, NamedTuple

from cannstream.graphs.model import GraphError

CHUNK_BYTES = 1 << 20
# Of a word, or of the space and comments between two.
MAX_GAP_BYTES = 1 << 20
# As spelled in the file. A longer string is only hashed.
MAX_STRING_BYTES = 32 << 10
# Follows the file's last byte, so that every pattern has something to stop at.
END = b"\0"
# Stands between adjacent strings, lest an escape at the end of one run into the next.
SEAM = b"\\\n"

# A quote after an odd number of backslashes ends nothing. The search itself passes over the commoner numbers.
_NOT_ESCAPED = b"".join(rb"(?<![^\\]\\{%d}.)" % count for count in (1, 3, 5, 7))
_LIKELY_END = {quote: re.compile(quote + _NOT_ESCAPED) for quote in (b'"', b"'")}
_INSIDE = {quote: re.compile(rb"(?:[^%b\\]++|\\.)*+" % quote, re.DOTALL) for quote in (b'"', b"'")}


class LongString(NamedTuple):
    """A string too long to keep."""

    digest: bytes


class Scanner:
    """Matches patterns against a file that it reads a chunk at a time, and counts lines for error messages."""

    def __init__(self, file: BinaryIO, head: bytes, chunk_bytes: int = CHUNK_BYTES) -> None:
        self._file, self._chunk_bytes = file, chunk_bytes
        self.window, self.at = head, 0
        self._ended = False
        self._line, self._counted_to = 1, 0

    def line(self) -> int:
        # Finding is much faster than counting, and most of a large dump has no line ends.
        if (first := self.window.find(b"\n", self._counted_to, self.at)) >= 0:
            self._line += self.window.count(b"\n", first, self.at)
        self._counted_to = self.at
        return self._line

    def error(self, cause: str) -> GraphError:
        return GraphError(f"line {self.line()}: {cause}")

    def cut_short(self) -> GraphError:
        line = self.line()
        if self._ended:
            last = len(self.window.rstrip(b"\0 \t\r\n"))
            line += self.window.count(b"\n", self.at, last) - self.window.count(b"\n", last, self.at)
        return GraphError(f"line {line}: the dump is cut short; copy it again, once the job has finished writing it")

    def take(self, pattern: re.Pattern[bytes]) -> re.Match[bytes] | None:
        """The pattern must not match a part of a token, as the window's edge may leave one."""
        while not (found := pattern.match(self.window, self.at)):
            if len(self.window) - self.at > MAX_GAP_BYTES or not self._advance():
                return None
        self.at = found.end()
        return found

    def rest(self) -> bytes | None:
        """All that is left of the file, if it is in the window."""
        return self.window[self.at : -len(END)] if self._ended else None

    def string(self, quote: bytes, adjacent: re.Pattern[bytes]) -> bytes | LongString:
        """Reads on from an opening quote, leaving escapes as they are. `adjacent` captures the next such, if any."""
        pieces, size, digest = [], 0, hashlib.sha256()
        while quote:
            end, closed = self._string_end(quote)
            piece = self.window[self.at : end]
            if b"\n" in piece:
                if self._ended and not closed and not self.window[self.at : -len(END)].partition(b"\n")[2].strip():
                    raise self.cut_short()
                raise self.error("a string is not closed on its line")
            self.line()
            self.at = self._counted_to = end + closed
            if closed:
                found = self.take(adjacent)
                quote = found[1] if found else b""
                piece += SEAM if quote else b""
            elif not self._advance():
                raise self.cut_short()
            size += len(piece)
            pieces.append(piece)
            if size > MAX_STRING_BYTES:
                digest.update(b"".join(pieces))
                pieces.clear()
        return LongString(digest.digest()) if size > MAX_STRING_BYTES else b"".join(pieces)

    def _string_end(self, quote: bytes) -> tuple[int, bool]:
        """Where the closing quote is; or else how far the window goes, short of an escape that its edge splits."""
        window, start = self.window, self.at
        while True:
            found = _LIKELY_END[quote].search(window, start)
            end = found.start() if found else len(window)
            if not window.endswith(b"\\", start, end) or (end - start - len(window[start:end].rstrip(b"\\"))) % 2 == 0:
                return end, bool(found)
            if not found:
                return end - 1, False
            # Where there is one such quote there may be millions, so take the exact way for a while.
            inside = _INSIDE[quote].match(window, end + 1, end + 1024)
            start = inside.end() if inside else end + 1

    def _advance(self) -> bool:
        if self._ended:
            return False
        self.line()
        chunk = self._file.read(self._chunk_bytes)
        self._ended = not chunk
        self.window = self.window[self.at :] + (chunk or b"\n" + END)
        self.at = self._counted_to = 0
        return True
