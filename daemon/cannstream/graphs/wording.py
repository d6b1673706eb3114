"""Names and figures as people read them."""

from cannstream.events.text import counted, printable


def shortened(text: str, most: int) -> str:
    """With escapes for control characters, and without its middle if it is long: names differ at either end."""
    if len(text) > 2 * most:
        text = text[:most] + text[-most:]
    text = printable(text)
    end = (most - 3) // 2
    return text if len(text) <= most else f"{text[: most - 3 - end]}...{text[-end:]}"


def duration(ns: float) -> str:
    for unit, size in (("s", 1e9), ("ms", 1e6), ("us", 1e3)):
        if ns >= size:
            return f"{ns / size:,.2f} {unit}"
    return f"{ns:.0f} ns"


def size(count: int) -> str:
    for unit, bits in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> bits:
            return f"{min(count, 2**63) / 2**bits:,.1f} {unit}"
    return counted(count, "byte")
