"""Many events in one Kafka message: an array in the events' own encoding, with a header that says so."""

import msgpack

HEADER = "packed"


def pack(events: list[bytes], encoding: str) -> bytes:
    if encoding == "json":
        return b"[%b]" % b",".join(events)
    return b"".join([msgpack.Packer(buf_size=8).pack_array_header(len(events)), *events])
