"""Numbers, flags, names of types and strings, from their spellings. Each raises `ValueError` for a wrong one."""

import codecs
import json
import re
from contextlib import suppress

from cannstream.graphs.reading.scanner import MAX_STRING_BYTES, LongString
from cannstream.graphs.reading.syntax import Scalar

# By their numbers in ge_ir.proto, which are not the profiler's.
DTYPES = (
    *("UNDEFINED", "FLOAT", "FLOAT16", "INT8", "UINT8", "INT16", "UINT16", "INT32", "INT64", "UINT32", "UINT64"),
    *("BOOL", "DOUBLE", "STRING", "DUAL_SUB_INT8", "DUAL_SUB_UINT8", "COMPLEX64", "COMPLEX128", "QINT8", "QINT16"),
    *("QINT32", "QUINT8", "QUINT16", "RESOURCE", "STRING_REF", "DUAL", "VARIANT", "BF16", "INT4", "UINT1", "INT2"),
    *("UINT2", "COMPLEX32", "HIFLOAT8", "FLOAT8_E5M2", "FLOAT8_E4M3FN", "FLOAT8_E8M0", "FLOAT6_E3M2", "FLOAT6_E2M3"),
    *("FLOAT4_E2M1", "FLOAT4_E1M2", "HIFLOAT4"),
)
_FLAGS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
# What protobuf's own escaping writes.
_AS_WRITTEN = re.compile(rb"""(?:[ !#-&(-\[\]-~]++|\\[0-3][0-7][0-7]|\\[nrt"'\\])*+""")
_ESCAPE = re.compile(
    rb"\\(?:([0-7]{1,3})|[xX]([0-9a-fA-F]{1,2})|((?:u[0-9a-fA-F]{4}(?:\\(?=u[0-9a-fA-F]{4}))?)+|U[0-9a-fA-F]{8})|(.))",
    re.DOTALL,
)
_LETTERS = {bytes([a]): bytes([b]) for a, b in zip(b"abfnrtv?\"'\\", b"\a\b\f\n\r\t\v?\"'\\", strict=True)}
_LETTERS[b"\n"] = b""


def integer(scalar: Scalar) -> int:
    word = _word(scalar)
    with suppress(ValueError):
        digits = word.lstrip("-")
        number = int(word, 8 if digits[:1] == "0" and digits.isdigit() else 0)
        if -(2**63) <= number < 2**64:
            return number
    raise ValueError(f"{word[:40]!r} is not an integer of 64 bits")


def real(scalar: Scalar) -> float:
    word = _word(scalar).lower()
    try:
        return float(word if word.endswith("inf") else word.removesuffix("f"))
    except ValueError:
        raise ValueError(f"{word[:40]!r} is not a number") from None


def flag(scalar: Scalar) -> bool:
    word = _word(scalar)
    if word.lower() not in _FLAGS:
        raise ValueError(f"{word[:40]!r} is neither true nor false")
    return _FLAGS[word.lower()]


def dtype(scalar: Scalar) -> str:
    """One that is newer than this table keeps its name or number."""
    word = _word(scalar).upper()
    if not re.fullmatch(r"-?\w{1,64}", word, re.ASCII):
        raise ValueError(f"{word[:40]!r} is not a data type")
    return DTYPES[int(word)] if word.isdigit() and int(word) < len(DTYPES) else word.removeprefix("DT_")


def dtype_number(scalar: Scalar) -> int | str:
    name = dtype(scalar)
    return DTYPES.index(name) if name in DTYPES else int(name) if name.isdigit() else name


def quoted(scalar: Scalar) -> bytes | LongString:
    if isinstance(scalar, str):
        raise ValueError(f"{scalar[:40]!r} should be a string, in quotes")
    return scalar


def short(scalar: Scalar) -> bytes:
    if isinstance(spelled := quoted(scalar), LongString):
        raise ValueError(f"a name or number is longer than {MAX_STRING_BYTES >> 10} KiB, which is the limit")
    return spelled


def from_text(spelled: bytes) -> bytes:
    if b"\\" not in spelled:
        return spelled
    return codecs.escape_decode(spelled)[0] if _AS_WRITTEN.fullmatch(spelled) else _ESCAPE.sub(_unescaped, spelled)


def from_json(spelled: bytes) -> bytes:
    if b"\\" not in spelled:
        return spelled
    try:
        text: str = json.loads(f'"{spelled.decode(errors="surrogateescape")}"', strict=False)
        return text.encode(errors="surrogateescape")
    except ValueError:
        raise ValueError("a string has an escape that JSON does not allow") from None


def from_atc(spelled: bytes, size: int | None) -> bytes:
    """For a field of bytes, whose size may be known. Some releases of ATC put C escapes within JSON's own."""
    data = from_json(spelled)
    return from_text(data) if len(data) != size and _AS_WRITTEN.fullmatch(data) else data


def _word(scalar: Scalar) -> str:
    """JSON has the names of types, and floats, in quotes."""
    return scalar if isinstance(scalar, str) else short(scalar).decode(errors="replace")


def _unescaped(escape: re.Match[bytes]) -> bytes:
    octal, hexadecimal, unicode, letter = escape.groups()
    with suppress(ValueError, KeyError, OverflowError):
        if unicode:
            return from_json(escape[0]) if unicode[:1] == b"u" else chr(int(unicode[1:], 16)).encode()
        return _LETTERS[letter] if letter else bytes([int(octal, 8) if octal else int(hexadecimal, 16)])
    raise ValueError(f"a string has the escape {escape[0][:12].decode(errors='replace')!r}, which means nothing")
