"""Which records are the same one, and which belong to one run of one engine."""

from vllm_probe.analysis.read.database import Database
from vllm_probe.analysis.read.records import Writer

_SUSPECTS = """
SELECT count(*) - count(DISTINCT hash(run, host, pid, tp_rank, step)) FROM parsed WHERE automatic
"""
_AUTOMATIC_COPIES = """
WITH repeated AS (
    SELECT run, host, pid, tp_rank, step, min(rowid) AS first FROM parsed WHERE automatic
    GROUP BY ALL HAVING count(*) > 1
)
SELECT parsed.rowid FROM parsed JOIN repeated USING (run, host, pid, tp_rank, step)
WHERE automatic AND parsed.rowid <> first
"""

# A hand-flushed record has no identity, and another forward_index in the log than in its file.
# Its times stand in for one. Forwards of one file that happen to agree in all of them are still
# told apart by their index, so each counts as often as it occurs in the file that has it most.
_HAND_COPIES = """
WITH hand AS (
    SELECT parsed.rowid AS id, writer, file, logged, step,
        hash(tp_rank, phase, requests, tokens, context_len, time_unix_us,
            host_model_start_to_flush_ms, host_gap_since_previous_flush_ms,
            list_sum([hash(e.key, e.value.count, e.value.total_ms)
                FOR e IN map_entries(regions)])) AS content
    FROM parsed JOIN writers ON writer = writers.rowid WHERE kind = 'record' AND NOT automatic
), repeated AS (
    FROM hand WHERE content IN (SELECT content FROM hand GROUP BY ALL HAVING count(*) > 1)
), numbered AS (
    SELECT id, logged, content,
        row_number() OVER (PARTITION BY file, logged, content ORDER BY id) AS occurrence
    FROM repeated WHERE id IN (SELECT min(id) FROM repeated GROUP BY writer, step, content)
), kept AS (
    SELECT id FROM numbered
    QUALIFY row_number() OVER (PARTITION BY content, occurrence ORDER BY logged, id) = 1
)
SELECT id FROM repeated ANTI JOIN kept USING (id)
"""

# A process whose index goes back has restarted. Each rank's nth start in a pod is one run.
# Workers that do not say their rank are peers of the pod's driver, and no later starts of it.
_NAME_HAND_RUNS = """
WITH turns AS (
    SELECT parsed.rowid AS id, source, writers.pid, tp_rank, beside_driver,
        coalesce(kind = 'record' AND step <= lag(step) OVER process, false) AS restarted
    FROM parsed JOIN writers ON writer = writers.rowid WHERE NOT automatic
    WINDOW process AS (PARTITION BY source, writers.pid, tp_rank ORDER BY parsed.rowid)
), lives AS (
    SELECT *, sum(restarted::INTEGER) OVER (PARTITION BY source, pid, tp_rank ORDER BY id) AS life
    FROM turns
), runs AS (
    SELECT source, pid, tp_rank, life, bool_or(beside_driver) AS is_peer,
        if(is_peer, 1, row_number() OVER (PARTITION BY source, tp_rank, is_peer ORDER BY min(id)))
            AS number
    FROM lives GROUP BY source, pid, tp_rank, life
), named AS (
    SELECT id, l.pid, coalesce(l.source, 'run') || '#' || number AS run
    FROM lives l JOIN runs r ON (l.source, l.pid, l.tp_rank, l.life)
        IS NOT DISTINCT FROM (r.source, r.pid, r.tp_rank, r.life)
)
UPDATE parsed SET run = named.run, pid = coalesce(parsed.pid, named.pid)
FROM named WHERE parsed.rowid = named.id
"""


def drop_copies_and_name_runs(database: Database, writers: list[Writer]) -> int:
    """Delete the copies from `parsed` and give every record a `run`. Returns how many went."""
    copies = 0
    # Most inputs have no copies, and hashes show that in a third of the time.
    if database.value(_SUSPECTS):
        copies = database.value(f"DELETE FROM parsed WHERE rowid IN ({_AUTOMATIC_COPIES})")
    if database.rows("SELECT 1 FROM parsed WHERE NOT automatic LIMIT 1"):
        database.create_from("writers", Writer, writers)
        copies += database.value(f"DELETE FROM parsed WHERE rowid IN ({_HAND_COPIES})")
        database.run(_NAME_HAND_RUNS)
    return int(copies)
