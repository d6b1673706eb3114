"""Writes the tables of tasks, runs, collectives and steps as Parquet files, a row group at a time."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from cannstream.errors import describe
from cannstream.kafka.connection import KafkaOptions
from cannstream.report.tables.batches import parts
from cannstream.service import allocation

NO_PYARROW = "--parquet needs pyarrow: pip install 'cannstream[parquet]'"


def write_parquet(sources: Sequence[str], kafka: KafkaOptions, folder: Path) -> list[str]:
    """Returns a line for each problem."""
    if not find_spec("pyarrow"):
        return [NO_PYARROW]
    from cannstream.report.tables.parquet_files import write_files

    allocation.tune()
    problems: list[str] = []
    try:
        write_files(parts(sources, kafka, problems), folder)
    except OSError as error:
        problems.append(f"cannot write Parquet files in {folder}: {describe(error)}")
    return problems
