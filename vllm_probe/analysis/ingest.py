"""Parse and check records with DuckDB, a chunk at a time, into the table `parsed`."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from vllm_probe.analysis.database import Database

_CHUNK_BYTES = 24 * 1024 * 1024
# Each chunk is parsed on one thread, while the next is being sifted.
_PARSERS = 3

_METADATA = """STRUCT(
    run VARCHAR, host VARCHAR, pid BIGINT, pp_rank USMALLINT, dp_rank USMALLINT, step BIGINT,
    time_unix_us BIGINT, phase VARCHAR, requests UINTEGER, prefill_tokens UINTEGER,
    decode_tokens UINTEGER, context_len UINTEGER, padded_tokens UINTEGER, graph VARCHAR,
    clock VARCHAR, detail BOOLEAN, gc_us UBIGINT, device_gap_us UBIGINT)"""
_REGION = """STRUCT(
    count UINTEGER, total_ms DOUBLE, self_ms DOUBLE, host_ms DOUBLE, timed_count UINTEGER)"""


def _select(verbatim: bool) -> str:
    """With `verbatim`, the whole metadata and the counters are kept too, which is slower."""
    return f"""
    WITH lines AS (
        SELECT *, $first + row_number() OVER () AS id,
            {f"TRY_CAST(metadata AS {_METADATA})" if verbatim else "metadata"} AS m,
            regions['step.execute'] AS execute, regions['step.sample'] AS sample,
            regions['model.forward'] AS model
        FROM read_json($path, format = 'newline_delimited', ignore_errors = true,
            hive_partitioning = false, maximum_object_size = 17000000, columns = {{
                _writer: 'INTEGER', _timer: 'BOOLEAN', schema: 'VARCHAR', version: 'INTEGER',
                tp_rank: 'UTINYINT', forward_index: 'BIGINT',
                metadata: '{"JSON" if verbatim else _METADATA}',
                {"counters: 'JSON'," if verbatim else ""}
                regions: 'MAP(VARCHAR, {_REGION})', host_model_start_to_flush_ms: 'DOUBLE',
                host_gap_since_previous_flush_ms: 'DOUBLE'}})
    )
    SELECT id, coalesce(_writer, $writer) AS writer,
        CASE
            WHEN _timer THEN 'timer'
            WHEN schema LIKE 'bi100-profile-event-v%'
                AND (schema <> 'bi100-profile-event-v1' OR version > 1) THEN 'newer'
            WHEN schema = 'bi100-profile-event-v1' AND version = 1 AND tp_rank IS NOT NULL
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
        m.run, m.host, m.pid, coalesce(m.dp_rank, 0)::INTEGER AS dp_rank,
        coalesce(m.pp_rank, 0)::INTEGER AS pp_rank, tp_rank::INTEGER AS tp_rank,
        CASE WHEN automatic THEN m.step ELSE forward_index END AS step,
        CASE WHEN m.time_unix_us BETWEEN 0 AND 1e17 THEN m.time_unix_us END AS time_unix_us,
        coalesce(m.phase, 'unknown') AS phase, m.requests, m.prefill_tokens, m.decode_tokens,
        coalesce(m.prefill_tokens::BIGINT + m.decode_tokens, m.prefill_tokens, m.decode_tokens)
            AS tokens,
        m.context_len, m.padded_tokens, m.graph, m.clock, coalesce(m.detail, false) AS detail,
        m.gc_us / 1000 AS gc_ms, m.device_gap_us / 1000 AS device_gap_ms,
        coalesce(execute.total_ms + sample.total_ms, execute.total_ms, sample.total_ms,
            model.total_ms) AS forward_ms,
        cardinality(regions) > (execute IS NOT NULL)::INTEGER + (sample IS NOT NULL)::INTEGER
            + (model IS NOT NULL)::INTEGER AS layered,
        model.host_ms / nullif(model.total_ms, 0) AS launch_share,
        CASE WHEN host_model_start_to_flush_ms BETWEEN 0 AND 1e12
            THEN host_model_start_to_flush_ms END AS host_model_start_to_flush_ms,
        CASE WHEN host_gap_since_previous_flush_ms BETWEEN 0 AND 1e12
            THEN host_gap_since_previous_flush_ms END AS host_gap_since_previous_flush_ms,
        regions {", metadata, counters" if verbatim else ""}
    FROM lines
    """


class Ingest:
    """Takes JSON lines in order. `id` in the table keeps that order."""

    def __init__(self, database: Database, schema: str, verbatim: bool) -> None:
        self._database = database
        self._schema = schema
        self._select = _select(verbatim)
        self._pool = ThreadPoolExecutor(_PARSERS)
        self._parsing: deque[Future[None]] = deque()
        self._chunks = 0
        self._chunk: BinaryIO | None = None
        self._bytes = 0
        self._writer = 0
        empty = database.scratch / "empty.jsonl"
        empty.touch()
        database.run(f"CREATE TABLE parsed AS {self._select}", path=str(empty), first=0, writer=0)

    def add(self, lines: bytes, writer: int) -> None:
        if writer != self._writer or self._bytes > _CHUNK_BYTES:
            self._submit()
            self._writer = writer
        if self._chunk is None:
            self._chunks += 1
            self._chunk = self._path().open("wb", buffering=1 << 18)
        self._bytes += self._chunk.write(lines)

    def finish(self) -> None:
        self._submit()
        while self._parsing:
            self._parsing.popleft().result()

    def close(self) -> None:
        if self._chunk is not None:
            self._chunk.close()
        self._pool.shutdown(cancel_futures=True)

    def _path(self) -> Path:
        return self._database.scratch / f"{self._schema}-{self._chunks}.jsonl"

    def _submit(self) -> None:
        if self._chunk is None:
            return
        self._chunk.close()
        self._chunk, self._bytes = None, 0
        if len(self._parsing) > _PARSERS:
            self._parsing.popleft().result()
        database = self._database.within(self._schema)
        self._parsing.append(
            self._pool.submit(self._parse, database, self._path(), self._chunks << 32, self._writer)
        )

    def _parse(self, database: Database, path: Path, first: int, writer: int) -> None:
        with database.connection:
            database.run(
                f"INSERT INTO parsed {self._select}", path=str(path), first=first, writer=writer
            )
        path.unlink()
