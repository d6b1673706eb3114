"""All that needs pyarrow."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq

from cannstream.events.choice import Choice
from cannstream.report.tables.batches import Part
from cannstream.report.tables.columns import Cells
from cannstream.report.tables.rows import Numbers

_ROW_GROUP = 1 << 15
_TYPES = {str: pa.string(), int: pa.int64(), bool: pa.bool_(), float: pa.float64()}


def write_files(parts: Iterable[Part], folder: Path) -> None:
    """Files that are there already are replaced only by whole ones."""
    files: dict[str, _File] = {}
    with ExitStack() as stack:
        for part in parts:
            if not files:
                folder.mkdir(parents=True, exist_ok=True)
                drafts = Path(stack.enter_context(TemporaryDirectory(prefix=".", dir=folder)))
            rows = pa.table({name: _array(column) for name, column in part.columns.items()})
            if part.table not in files:
                files[part.table] = stack.enter_context(closing(_File(drafts / part.table, rows.schema)))
            files[part.table].add(rows)
        for table, file in files.items():
            file.finish(folder / f"{table}.parquet")


def _array(column: Cells) -> pa.Array:
    kind, cells = _TYPES[column.kind], column.cells
    if isinstance(cells, Choice):
        return pa.array(cells.values, kind).take(cells.index)
    if isinstance(cells, Numbers):
        return pa.array(cells.values, kind, mask=~cells.known)
    return pa.array(cells, kind, from_pandas=True)


class _File:
    """Writes rows as they come, and starts again from its own rows when some bring new columns."""

    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self._path, self._writer = path, _writer(path, schema)
        self._waiting: list[pa.Table] = []

    def add(self, rows: pa.Table) -> None:
        self._waiting.append(rows)
        if sum(map(len, self._waiting)) >= _ROW_GROUP:
            self._flush()

    def finish(self, path: Path) -> None:
        self._flush()
        self.close()
        self._path.replace(path)

    def close(self) -> None:
        self._writer.close()

    def _flush(self) -> None:
        schema = pa.unify_schemas([self._writer.schema, *(rows.schema for rows in self._waiting)])
        if schema != self._writer.schema:
            self.close()
            narrow = self._path.replace(self._path.with_suffix(".narrow"))
            self._writer = _writer(self._path, schema)
            with pq.ParquetFile(narrow) as earlier:
                for group in range(earlier.num_row_groups):
                    self._write([earlier.read_row_group(group)])
            narrow.unlink()
        self._write(self._waiting)
        self._waiting = []

    def _write(self, tables: list[pa.Table]) -> None:
        if rows := pa.concat_tables([self._writer.schema.empty_table(), *tables], promote_options="default"):
            self._writer.write_table(rows)


def _writer(path: Path, schema: pa.Schema) -> pq.ParquetWriter:
    return pq.ParquetWriter(path, schema, compression="zstd")
