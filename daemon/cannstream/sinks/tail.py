"""Makes an event file safe to append to, reading only its two ends.

A kill can leave half an event at the end, and a power cut can leave zeros. Neither was acknowledged and saved in a
checkpoint, so both will be sent again and may be cut off. Nothing else is ever cut: every event opens with its `v`
field, and that is how ours are told from other data.

Zeros can complete the last value of a torn MessagePack event. That one stays, since a sound event may end in zeros
too; it is sent again with a higher `rev`.
"""

import os
import re
from collections import deque

import msgpack
import orjson

# A torn end is looked for in this much of the file, and then in the larger stretch: more than the sink writes at once.
_WINDOWS = (1 << 20, 64 << 20)
_OPENINGS_TRIED = 1000
_JSON_OPENING = b'{"v":1,"type":"'
_MSGPACK_OPENINGS = tuple(
    header + b"\xa1v\x01\xa4type"
    for header in [bytes([0x80 + count]) for count in range(16)] + [bytes([0xDE, 0, count]) for count in range(64)]
)
_MSGPACK_EVENT = re.compile(rb"(?:\xde\x00.|[\x80-\x8f])\xa1v.\xa4type", re.DOTALL)


class ForeignFile(Exception):
    """Events added to this file could not be read back."""


def repair_tail(descriptor: int, encoding: str) -> int:
    """Leave the file ending where a new event can begin. Returns how many bytes were cut off."""
    size = os.fstat(descriptor).st_size
    head = os.pread(descriptor, 32, 0)
    if encoding == "json" and _MSGPACK_EVENT.match(head):
        raise ForeignFile("it holds MessagePack events, and the encoding is json")
    if encoding == "msgpack" and head.startswith(_JSON_OPENING):
        raise ForeignFile("it holds JSON events, and the encoding is msgpack")
    if encoding == "msgpack" and not _opens_as(head, _MSGPACK_OPENINGS):
        raise ForeignFile("it holds something other than MessagePack events")

    find_torn = _torn_json if encoding == "json" else _torn_msgpack
    for window in _WINDOWS:
        start = max(0, size - window)
        torn = find_torn(os.pread(descriptor, size - start, start), start == 0)
        if torn is not None or start == 0:
            break
    if torn:
        os.ftruncate(descriptor, size - torn)
    elif encoding == "msgpack" and torn is None:
        raise ForeignFile("it ends in something other than MessagePack events")
    elif encoding == "json" and size and os.pread(descriptor, 1, size - 1) != b"\n":
        os.write(descriptor, b"\n")
    return torn or 0


def _opens_as(data: bytes, openings: tuple[bytes, ...]) -> bool:
    """Whether this could be an event, or the first part of one with nothing but zeros after it."""
    written = data.rstrip(b"\0")
    return any(written.startswith(opening) or opening.startswith(written) for opening in openings)


def _torn_json(tail: bytes, whole_file: bool) -> int | None:
    """The length of the torn end, or None if this stretch does not tell."""
    before, line_end, last = tail.rpartition(b"\n")
    if not (line_end or whole_file):
        return None
    follows_an_event = not line_end or before.rpartition(b"\n")[2].startswith(_JSON_OPENING)
    if not (last.startswith(_JSON_OPENING) or (follows_an_event and _opens_as(last, (_JSON_OPENING,)))):
        return 0
    try:
        orjson.loads(last)
    except orjson.JSONDecodeError:
        return len(last)
    return 0


def _torn_msgpack(tail: bytes, whole_file: bool) -> int | None:
    """The length of the torn end, or None if this stretch does not tell."""
    # A number inside an event can look like an opening, so one counts only if a whole event follows it.
    for opening in reversed(deque(_MSGPACK_EVENT.finditer(tail), _OPENINGS_TRIED)):
        if length := _length_of_events(tail[opening.start() :]):
            rest = tail[opening.start() + length :]
            break
    else:
        if not whole_file:
            return None
        rest = tail
    return len(rest) if _opens_as(rest, _MSGPACK_OPENINGS) and _is_unfinished(rest.rstrip(b"\0")) else None


def _length_of_events(data: bytes) -> int:
    unpacker = msgpack.Unpacker(max_buffer_size=_WINDOWS[-1])
    unpacker.feed(data)
    length = 0
    try:
        for value in unpacker:
            if not (isinstance(value, dict) and value.keys() >= {"v", "type", "id"}):
                break
            length = unpacker.tell()
    except (ValueError, msgpack.UnpackException):
        pass
    return length


def _is_unfinished(data: bytes) -> bool:
    unpacker = msgpack.Unpacker(max_buffer_size=_WINDOWS[-1])
    unpacker.feed(data)
    try:
        unpacker.skip()
    except (ValueError, msgpack.UnpackException) as error:
        return isinstance(error, msgpack.OutOfData)
    return False
