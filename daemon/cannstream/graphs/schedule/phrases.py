"""Traits in words. No operator's name appears in them."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

_LOADS = {True: "contiguous loads", False: "strided loads", None: "contiguity unknown"}
_TAILS = {True: "aligned tail", False: "unaligned tail", None: "tail alignment unknown"}
_PATTERNS = {"contiguous": "contiguous", "alternating": "alternating", "neither": "scattered"}
_REDUCES = {True: "last-axis reduce", False: "outer-axis reduce", None: "reduce on unknown axes"}
_FULL_LOADS = {True: " needing a full load", False: "", None: " that may need a full load"}


def describe(traits: Mapping[str, Any]) -> list[str]:
    phrases = [_LOADS[traits["contiguous"]], _TAILS[traits["tail_aligned"]]]
    phrases += [f"{_PATTERNS[each['pattern']]} broadcast" for each in traits["broadcasts"]]
    if not traits["broadcasts_complete"]:
        phrases.append("further broadcasts unknown" if traits["broadcasts"] else "broadcasts unknown")
    if traits["remove_pads"]:
        phrases.append(f"unaligned variant with {traits['remove_pads']} RemovePad")
    phrases += [_REDUCES[each["last_axis"]] + _FULL_LOADS[each["full_load"]] for each in traits["reduces"]]
    if traits["norm_structure"]:
        phrases.append("norm structure")
    for each in traits["concats"]:
        axis = "an unknown axis" if each["axis"] is None else f"axis {each['axis']}"
        phrases.append("first-axis concat" if each["first_axis"] else f"concat on {axis}")
    return [phrase if count == 1 else f"{phrase} ({count} times)" for phrase, count in Counter(phrases).items()]
