"""A scratch DuckDB that stays within a memory limit and leaves nothing behind."""

import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import msgspec

from vllm_probe.analysis.read.columns import field_types, struct_type
from vllm_probe.analysis.read.errors import InputError
from vllm_probe.ledger.slow_rule import REPORT_THRESHOLD_S, TIMES_TYPICAL

Row = dict[str, Any]
_Typed = TypeVar("_Typed")

_MACROS = rf"""
CREATE MACRO is_per_layer(name) AS regexp_matches(name, '^L\d+\.');
CREATE MACRO is_collective(name) AS ends_with(name, 'all_reduce') AND NOT is_per_layer(name);
CREATE MACRO is_serving(phase) AS phase NOT IN ('startup', 'dummy');
-- From a step's first event to its last. A forward's time leaves out the wait before sampling.
CREATE MACRO step_ms(forward_ms, sample_gap_ms) AS forward_ms + coalesce(sample_gap_ms, 0);
-- slow_rule.slow_from_s, at the reports' threshold.
CREATE MACRO slow_from_ms(typical_ms) AS
    greatest({TIMES_TYPICAL} * typical_ms, typical_ms + {1000 * REPORT_THRESHOLD_S});
CREATE MACRO octaves(n) AS log2(greatest(n, 1));
"""


def _tidy(value: Any) -> Any:
    # Parallel sums differ in their last digits from run to run.
    if isinstance(value, float):
        return round(round(value, 9), 6) if math.isfinite(value) else None
    return value


@dataclass
class Database:
    """Text from a file reaches SQL only as data or as a bound parameter."""

    connection: duckdb.DuckDBPyConnection
    scratch: Path

    def run(self, sql: str, **parameters: Any) -> None:
        self.connection.execute(sql, parameters or None)

    def stream(self, sql: str, **parameters: Any) -> Iterator[Row]:
        """The rows of a query. No other query may run until they have all been taken."""
        result = self.connection.execute(sql, parameters or None)
        names = [column[0] for column in result.description]
        while batch := result.fetchmany(2048):
            for row in batch:
                yield dict(zip(names, map(_tidy, row), strict=True))

    def rows(self, sql: str, **parameters: Any) -> list[Row]:
        return list(self.stream(sql, **parameters))

    def row(self, sql: str, **parameters: Any) -> Row:
        return self.rows(sql, **parameters)[0]

    def read(self, kind: type[_Typed], sql: str, /, **parameters: Any) -> list[_Typed]:
        """The rows as structs or dataclasses, whose fields take the columns of the same names."""
        return [msgspec.convert(row, kind, strict=False) for row in self.stream(sql, **parameters)]

    def read_one(self, kind: type[_Typed], sql: str, /, **parameters: Any) -> _Typed:
        return self.read(kind, sql, **parameters)[0]

    def value(self, sql: str, **parameters: Any) -> Any:
        """The first column of the first row."""
        return next(iter(self.row(sql, **parameters).values()))

    def create_from(
        self, table: str, struct: type[msgspec.Struct], rows: Sequence[msgspec.Struct]
    ) -> None:
        """Make a small table with a column for each field of a struct."""
        self.run(
            f"""CREATE OR REPLACE TABLE {table} AS
            SELECT unnest(TRY_CAST($rows::JSON AS {struct_type(field_types(struct))}[]),
                recursive := true)""",
            rows=msgspec.json.encode(rows).decode(),
        )

    def within(self, schema: str) -> "Database":
        """Another connection, whose tables go into the schema of that name."""
        cursor = self.connection.cursor()
        cursor.execute(
            f"CREATE SCHEMA IF NOT EXISTS {schema}; SET search_path = '{schema},main';"
            "SET enable_progress_bar = false"
        )
        return Database(cursor, self.scratch)

    def another_connection(self) -> "Database":
        """One to the same tables, for another thread."""
        return self.within(self.value("SELECT current_schema()"))


@contextmanager
def open_database() -> Iterator[Database]:
    try:
        with tempfile.TemporaryDirectory(prefix="vllm-probe-analysis-") as scratch:
            config: dict[str, Any] = {
                "memory_limit": "1100MB",
                # Each thread has buffers of its own, which must fit in that limit.
                "threads": min(os.cpu_count() or 1, 4),
                "temp_directory": scratch,
                # Records are known by their rowid, which a checkpoint would change.
                "checkpoint_threshold": "100TB",
                "autoinstall_known_extensions": False,
            }
            with duckdb.connect(config=config) as connection:
                connection.execute("SET enable_progress_bar = false;" + _MACROS)
                yield Database(connection, Path(scratch))
    except (duckdb.OutOfMemoryException, duckdb.IOException, OSError) as error:
        raise InputError(
            f"Ran out of working space: {str(error).splitlines()[0]}. Point TMPDIR at a writable "
            "disk with more room, or give fewer files."
        ) from error
