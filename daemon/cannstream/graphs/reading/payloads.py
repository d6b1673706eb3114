"""Decides which payloads stay in memory."""

import hashlib
from collections.abc import Callable

from cannstream.graphs.model import Payload, TensorDesc
from cannstream.graphs.reading.scanner import LongString

MAX_KEPT_BYTES = 4096
BUDGET_BYTES = 32 << 20
# Axes, shapes and scalars are this small. The second half of the budget is theirs, so weights cannot crowd them out.
TINY_BYTES = 128
_OVERHEAD_BYTES = 256


class Payloads:
    """Makes the payloads of one file. It keeps small values within a budget, and only a digest of the others."""

    def __init__(self, decode: Callable[[bytes, int | None], bytes]) -> None:
        self._decode = decode
        # By the digest of the spelling, so that a value which was kept once is kept each time, and equals itself.
        self._kept: dict[bytes, tuple[bytes, bytes]] = {}
        self._spent_bytes = 0
        self.unknown_count = 0

    def of(self, tensor: TensorDesc, spelled: bytes | LongString) -> Payload:
        if isinstance(spelled, LongString):
            return Payload(tensor, b"spelled " + spelled.digest)
        size = tensor.bytes
        if not spelled:
            return Payload.of(tensor, b"") if size == 0 else self.unknown(tensor)
        key = b"spelled " + hashlib.sha256(spelled).digest()
        if key not in self._kept and self._has_room(size or len(spelled)):
            data = self._decode(spelled, size)
            if not data:
                return self.of(tensor, b"")
            if self._has_room(len(data)):
                self._kept[key] = hashlib.sha256(data).digest(), data
                self._spent_bytes += len(data) + _OVERHEAD_BYTES
        return Payload(tensor, *self._kept[key]) if key in self._kept else Payload(tensor, key)

    def unknown(self, tensor: TensorDesc) -> Payload:
        """A value that the dump does not give, and so cannot be said to equal any other."""
        self.unknown_count += 1
        return Payload(tensor, b"unknown %d" % self.unknown_count)

    def _has_room(self, size: int) -> bool:
        budget = BUDGET_BYTES if size <= TINY_BYTES else BUDGET_BYTES // 2
        return size <= MAX_KEPT_BYTES and self._spent_bytes + size <= budget
