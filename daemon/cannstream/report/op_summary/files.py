"""Writes msprof's `op_summary.csv` and `op_statistic.csv` for each capture."""

import errno
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryFile

from cannstream.errors import describe
from cannstream.kafka.connection import KafkaOptions
from cannstream.report.op_summary.counters import CounterCells
from cannstream.report.op_summary.rows import OpSummary
from cannstream.report.tables.input import NO_SINGLE_EVENTS, captures
from cannstream.service import allocation

log = logging.getLogger(__name__)

_MAX_NAME_BYTES = 200


def write_csv(sources: Sequence[str], kafka: KafkaOptions, folder: Path) -> list[str]:
    """Returns a line for each problem."""
    allocation.tune()
    problems: list[str] = []
    taken: set[str] = set()
    has_single_events, without_rows = False, []
    for capture, batches in captures(sources, kafka, ("hccl_op", "run", "task"), problems):
        try:
            with TemporaryFile() as spool:
                summary = OpSummary(capture, CounterCells(spool))
                for batch in batches:
                    has_single_events |= batch.type != "hccl_op"
                    summary.add(batch)
                if summary.finish():
                    files = {"op_summary.csv": summary.lines(), "op_statistic.csv": summary.statistic_lines()}
                    _write(folder / _unused(_folder_name(capture.name), taken), files)
                else:
                    without_rows.append(_folder_name(capture.name))
        except OSError as error:
            return [*problems, f"cannot write CSV files in {folder}: {describe(error)}"]
    if not has_single_events:
        problems.append(NO_SINGLE_EVENTS)
    elif without_rows:
        more = f" and {len(without_rows) - 1} more" * (len(without_rows) > 1)
        log.warning("no op_summary.csv for %s%s: a row needs both a kernel's task and its run", without_rows[0], more)
    return problems


def _folder_name(capture: str) -> str:
    """One plain step of a path, since an event can say anything."""
    name = re.sub(r"^[.-]|[^\w.,+=@ -]", "_", capture)
    return name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore") or "_"


def _unused(name: str, taken: set[str]) -> str:
    """Some file systems ignore case."""
    candidates = chain([name], (f"{name}-{number}" for number in count(2)))
    name = next(candidate for candidate in candidates if candidate.casefold() not in taken)
    taken.add(name.casefold())
    return name


def _write(folder: Path, files: dict[str, Iterator[str]]) -> None:
    """A link that is there already is not followed, and a table that this capture lacks is not left from another."""
    if folder.is_symlink():
        raise OSError(errno.ELOOP, "it is a link, which is not followed", str(folder))
    folder.mkdir(parents=True, exist_ok=True)
    for name, pieces in files.items():
        (folder / name).unlink(missing_ok=True)
        if first := next(pieces, ""):
            with open(folder / name, "x", encoding="utf-8", newline="") as file:
                file.writelines(chain([first], pieces))
