"""Parse and check records with DuckDB, a batch at a time, into the table `parsed`."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import BinaryIO

import duckdb

from vllm_probe.analysis.read.columns import (
    METADATA_COLUMNS,
    METADATA_TYPES,
    REGION_TYPES,
    struct_type,
)
from vllm_probe.analysis.read.database import Database
from vllm_probe.formats.record import SCHEMA

# DuckDB parses the parts of a batch side by side. It has to copy the rows of a small batch twice.
_PART_BYTES = 8 * 1024 * 1024
_PARTS_IN_BATCH = 16

_METADATA = struct_type(METADATA_TYPES)
_REGION = struct_type(REGION_TYPES)
# Hand-flushed records may lack any field, and these columns are grouped by.
_DEFAULTED = {
    "dp_rank": "coalesce(TRY_CAST(m.dp_rank AS USMALLINT), 0)::INTEGER",
    "pp_rank": "coalesce(TRY_CAST(m.pp_rank AS USMALLINT), 0)::INTEGER",
    "step": "CASE WHEN automatic THEN m.step ELSE forward_index END",
    "phase": "coalesce(m.phase, 'unknown')",
    "detail": "coalesce(m.detail, false)",
}
_COLUMNS = ", ".join(f'{sql} AS "{name}"' for name, sql in (METADATA_COLUMNS | _DEFAULTED).items())


def _select(verbatim: bool) -> str:
    """The query that parses records. `verbatim` also keeps metadata and counters as JSON."""
    return f"""
    WITH lines AS (
        SELECT *,
            {f"TRY_CAST(metadata AS {_METADATA})" if verbatim else "metadata"} AS m,
            -- Looking a figure up in these is quicker than copying a region out of the map.
            map_keys(regions) AS names, [r.total_ms FOR r IN map_values(regions)] AS totals,
            totals[list_position(names, 'step.execute')] AS execute,
            totals[list_position(names, 'step.sample')] AS sample,
            list_position(names, 'model.forward') AS model
        FROM read_json($paths, format = 'newline_delimited', ignore_errors = true,
            hive_partitioning = false, maximum_object_size = 17000000, columns = {{
                _writer: 'INTEGER', _timer: 'BOOLEAN', schema: 'VARCHAR', version: 'INTEGER',
                tp_rank: 'UTINYINT', forward_index: 'BIGINT',
                metadata: '{"JSON" if verbatim else _METADATA}',
                {"counters: 'JSON'," if verbatim else ""}
                regions: 'MAP(VARCHAR, {_REGION})', host_model_start_to_flush_ms: 'DOUBLE',
                host_gap_since_previous_flush_ms: 'DOUBLE'}})
    )
    SELECT coalesce(_writer, $writer) AS writer,
        CASE
            WHEN _timer THEN 'timer'
            WHEN schema LIKE 'bi100-profile-event-v%'
                AND (schema <> '{SCHEMA}' OR version > 1) THEN 'newer'
            WHEN schema = '{SCHEMA}' AND version = 1 AND tp_rank IS NOT NULL
                AND forward_index BETWEEN 0 AND 1e15 AND cardinality(regions) > 0
                AND NOT list_contains([coalesce(
                    r.count > 0 AND r.total_ms BETWEEN 0 AND 1e12
                    AND coalesce(r.self_ms, 0) BETWEEN 0 AND 1e12
                    AND coalesce(r.host_ms, 0) BETWEEN 0 AND 1e12, false)
                    FOR r IN map_values(regions)], false) THEN 'record'
            ELSE 'invalid'
        END AS kind,
        coalesce(m.run IS NOT NULL AND m.host IS NOT NULL AND m.pid IS NOT NULL
            AND m.step BETWEEN 0 AND 1e15, false) AS automatic,
        {_COLUMNS}, tp_rank::INTEGER AS tp_rank,
        coalesce(m.prefill_tokens::BIGINT + m.decode_tokens, m.prefill_tokens, m.decode_tokens)
            AS tokens,
        automatic AND coalesce(m.phase = 'unknown', false) AND tokens IS NULL AS batch_unread,
        coalesce(execute + sample, execute, sample, totals[model]) AS forward_ms,
        cardinality(regions) > (execute IS NOT NULL)::INTEGER + (sample IS NOT NULL)::INTEGER
            + (model IS NOT NULL)::INTEGER AS layered,
        CASE WHEN m.graph <> 'full' AND totals[model] > 0
            THEN map_values(regions)[model].host_ms / totals[model] END AS launch_share,
        CASE WHEN host_model_start_to_flush_ms BETWEEN 0 AND 1e12
            THEN host_model_start_to_flush_ms END AS host_model_start_to_flush_ms,
        CASE WHEN host_gap_since_previous_flush_ms BETWEEN 0 AND 1e12
            THEN host_gap_since_previous_flush_ms END AS host_gap_since_previous_flush_ms,
        regions {", metadata, counters" if verbatim else ""}
    FROM lines
    """


class Ingest:
    """Takes JSON lines in order. The table's `rowid` keeps that order."""

    def __init__(self, database: Database, schema: str, verbatim: bool) -> None:
        self._database = database
        self._schema = schema
        self._select = _select(verbatim)
        # One batch is parsed while the next is being read.
        self._parser = ThreadPoolExecutor(1)
        self._parsing: Future[None] | None = None
        self._parsing_file = False
        self._batches = 0
        self._parts: list[Path] = []
        self._part: BinaryIO | None = None
        self._part_bytes = 0
        self._writer = 0

    def add(self, lines: bytes, writer: int) -> None:
        if writer != self._writer:
            self._submit()
            self._writer = writer
        if self._part_bytes > _PART_BYTES:
            self._close_part()
            # The first batch is small, so that the parser has work early.
            if len(self._parts) >= (_PARTS_IN_BATCH if self._batches else 4):
                self._submit()
        if self._part is None:
            name = f"{self._schema}-{self._batches}-{len(self._parts):03}.jsonl"
            self._parts.append(self._database.scratch / name)
            self._part = self._parts[-1].open("wb", buffering=1 << 16)
        self._part_bytes += self._part.write(lines)

    def add_file(
        self, path: Path, writer: int, torn_lines: int, advance: Callable[[int], None]
    ) -> bool:
        """Parse a file where it lies, which saves copying it.

        Adds nothing, and returns False, if more than `torn_lines` of its lines are not records.
        """
        self._submit()
        self._wait()
        # DuckDB would read a pattern, or a compression, into the file's own name.
        link = self._database.scratch / f"{self._schema}-whole.jsonl"
        connection, size, shown = self._database.connection, path.stat().st_size, 0
        invalid = "SELECT count(*) FROM parsed WHERE kind = 'invalid'"
        allowed = torn_lines + (self._database.value(invalid) if self._batches else 0)
        connection.execute(
            "SET enable_progress_bar = true; SET enable_progress_bar_print = false; BEGIN"
        )
        self._parsing_file = True
        try:
            link.symlink_to(path.resolve())
            parsing = self._parser.submit(self._parse, self._verb(), [link], writer)
            while not wait([parsing], timeout=0.2).done:
                # DuckDB 1.2 does not tell its progress.
                percent = getattr(connection, "query_progress", float)()
                advance(step := max(0, int(size * min(percent, 99) / 100) - shown))
                shown += step
            parsing.result()
            clean = bool(self._database.value(invalid) <= allowed)
        except (duckdb.Error, OSError):
            clean = False
        self._parsing_file = False
        link.unlink(missing_ok=True)
        connection.execute(f"{'COMMIT' if clean else 'ROLLBACK'}; SET enable_progress_bar = false")
        self._batches += clean
        advance(size - shown if clean else -shown)
        return clean

    def finish(self) -> None:
        if not self._batches:
            self.add(b"", self._writer)
        self._submit()
        self._wait()

    def close(self) -> None:
        self._close_part()
        # After Ctrl-C, a large file may still be being parsed.
        if self._parsing_file:
            self._database.connection.interrupt()
        self._parser.shutdown()

    def _close_part(self) -> None:
        if self._part is not None:
            self._part.close()
        self._part, self._part_bytes = None, 0

    def _verb(self) -> str:
        return "INSERT INTO parsed" if self._batches else "CREATE TABLE parsed AS"

    def _wait(self) -> None:
        if self._parsing is not None:
            self._parsing.result()

    def _submit(self) -> None:
        self._close_part()
        if self._parts:
            self._wait()
            self._parsing = self._parser.submit(
                self._parse, self._verb(), self._parts, self._writer
            )
            self._parts = []
            self._batches += 1

    def _parse(self, verb: str, parts: list[Path], writer: int) -> None:
        self._database.run(f"{verb} {self._select}", paths=list(map(str, parts)), writer=writer)
        for part in parts:
            part.unlink()
