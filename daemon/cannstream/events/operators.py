"""What the name of a collective says about it."""

import re
from functools import lru_cache


@lru_cache(maxsize=1024)
def operator_of(name: str) -> str | None:
    """`allreduce` for `hcom_allReduce__503_0_1` and for `HcomAllReduce`. None for a name that has not arrived."""
    found = re.match(r"(?:hcom|hccl)?_?([a-z]{1,64})", name.rpartition("/")[2].lower())
    return found[1] if found else None


def is_paired(operator: str | None) -> bool:
    """Whether it is between two ranks, so that the rest of the group need not launch it."""
    return operator is not None and any(word in operator for word in ("send", "recv", "receive"))
