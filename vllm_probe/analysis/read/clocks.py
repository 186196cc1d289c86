"""Puts all records on one steady timeline, on which setting the wall clock changes nothing.

A record's `steady_us` is its host's monotonic time plus a fixed offset, chosen so that it equals
Unix time at the first record. Durations and order come from it, and times of day do not.

Older records have only the wall clock. They do hold the host's time from one forward to the next,
so a change of the clock shows as a disagreement between the two, and is subtracted.
"""

from collections import defaultdict
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from vllm_probe.analysis.read.database import Database

# A smaller disagreement between two clocks is not taken for a change of one.
TOLERANCE_US = 1_000_000
# Clocks are set rarely. Older records that disagree more often have wrong host times instead.
_MAX_CHANGES = 8
_MAX_NOTES = 3
_KEYS = ("run", "host", "pid", "tp_rank")
_PROCESS = ", ".join(_KEYS)

# A process is `suspect` if its clocks disagree over its whole life. Only those need the next
# query, which sorts their records.
_PROCESSES = f"""
CREATE TABLE processes AS
SELECT {_PROCESS}, min(dp_rank) AS dp_rank, count(monotonic_us) = count(*) AS monotonic,
    count(*) AS records, min(step) AS first_step, max(step) AS last_step,
    arg_min(time_unix_us, step) AS first_us, arg_max(time_unix_us, step) AS last_us,
    if(monotonic, arg_min(monotonic_us, step), first_us) AS first_reading_us,
    arg_max(time_unix_us - monotonic_us, step) AS last_offset_us,
    coalesce(abs(if(monotonic,
        max(time_unix_us - monotonic_us) - min(time_unix_us - monotonic_us),
        max(time_unix_us) - min(time_unix_us)
            - 1000 * sum(host_model_start_to_flush_ms + host_gap_since_previous_flush_ms)
            - 1000 * (arg_min(forward_ms, step) - arg_max(forward_ms, step))
    )) >= {TOLERANCE_US}, true) AS suspect
FROM parsed WHERE automatic AND time_unix_us IS NOT NULL GROUP BY {_PROCESS}
"""

# An older record's host times run from one model call to the next. That differs from one step's
# start to the next by the preparation before the call, which the two forwards' times bound. Where
# steps are missing, only a clock that goes back can be told from a server that was idle. A long
# gap that the device saw too is real.
_CHANGES = f"""
WITH pairs AS (
    SELECT {_PROCESS}, monotonic, records, step, time_unix_us,
        lag(time_unix_us) OVER steps AS previous_us, time_unix_us - previous_us AS wall_us,
        CASE WHEN monotonic THEN monotonic_us - lag(monotonic_us) OVER steps
            WHEN step = lag(step) OVER steps + 1 THEN (1000 * (host_gap_since_previous_flush_ms
                + lag(host_model_start_to_flush_ms) OVER steps))::BIGINT
        END AS passed_us,
        1000 * coalesce(lag(forward_ms) OVER steps, 0) AS previous_forward_us,
        previous_forward_us + 1000 * coalesce(forward_ms, 0) AS forwards_us, device_gap_ms
    FROM parsed JOIN (FROM processes WHERE suspect) USING ({_PROCESS})
    WHERE automatic AND time_unix_us IS NOT NULL
    WINDOW steps AS (PARTITION BY {_PROCESS} ORDER BY step)
)
SELECT ({_PROCESS}) AS process, step, time_unix_us, previous_us,
    wall_us - coalesce(passed_us, previous_forward_us::BIGINT) AS change_us
FROM pairs
WHERE CASE
    WHEN monotonic THEN abs(change_us) >= {TOLERANCE_US}
    WHEN wall_us <= -{TOLERANCE_US} THEN true
    WHEN change_us > 0 AND 1000 * device_gap_ms > wall_us / 2 THEN false
    ELSE abs(wall_us - passed_us) >= {TOLERANCE_US} + forwards_us
END
QUALIFY if(monotonic, row_number() OVER (PARTITION BY {_PROCESS} ORDER BY step) <= {_MAX_CHANGES},
    count(*) OVER (PARTITION BY {_PROCESS}) <= least({_MAX_CHANGES}, records // 3))
ORDER BY {_PROCESS}, step
"""

_TIMED = f"""
CREATE VIEW timed AS
SELECT p.rowid AS id, p.*,
    CASE WHEN if(monotonic, monotonic_us, time_unix_us) + offset_us BETWEEN 0 AND 2e17
        THEN if(monotonic, monotonic_us, time_unix_us) + offset_us ELSE time_unix_us
    END AS steady_us
FROM parsed p LEFT JOIN stretches s
    ON {" AND ".join(f"p.{key} = s.{key}" for key in _KEYS)}
    AND p.step BETWEEN first_step AND last_step
"""


class _Steps(msgspec.Struct, frozen=True):
    """Consecutive steps of one process."""

    run: str
    host: str
    pid: int
    tp_rank: int
    monotonic: bool
    first_step: int
    last_step: int
    # The wall clock at those two steps.
    first_us: int
    last_us: int


class _Process(_Steps, frozen=True):
    dp_rank: int
    # Its monotonic clock at the first step, or else its wall clock.
    first_reading_us: int
    # How far the wall clock was ahead of the monotonic one at the last step.
    last_offset_us: int | None


class _Change(msgspec.Struct):
    """The wall clock was set just before this step."""

    process: tuple[str, str, int, int]
    step: int
    time_unix_us: int
    previous_us: int
    change_us: int

    def describe(self) -> str:
        direction, seconds = "forward" if self.change_us > 0 else "back", abs(self.change_us) / 1e6
        return f"The clock on {self.process[1]} was set {direction} by {seconds:,.0f} s."


class _Stretch(_Steps, frozen=True):
    """Steps between which the wall clock was not set."""

    # Added to a record's monotonic time, or else to its wall time, this gives the steady time.
    offset_us: int
    # How far the wall clock is ahead of the steady time.
    ahead_us: int


@dataclass(frozen=True)
class Clocks:
    by_run: dict[str, list[_Stretch]]
    notes: list[str]

    @property
    def changed(self) -> bool:
        """Whether times of day and the steady timeline differ by enough to matter."""
        return bool(self.notes)

    def steady_us(self, unix_us: int, run: str, host: str | None, step: int | None = None) -> int:
        """Place something that has only a time of day, such as a stall, by the nearest records."""

        def distance(stretch: _Stretch) -> tuple[bool, bool, int]:
            return (
                stretch.host != host,
                step is None or not stretch.first_step <= step <= stretch.last_step,
                max(0, stretch.first_us - unix_us, unix_us - stretch.last_us),
            )

        if not self.changed or run not in self.by_run:
            return unix_us
        return unix_us - min(self.by_run[run], key=distance).ahead_us


def align_clocks(database: Database) -> Clocks:
    """Make the view `timed`, which is `parsed` with `id` and `steady_us`."""
    database.run(_PROCESSES)
    changes = database.read(_Change, _CHANGES)
    processes = database.read(_Process, f"FROM processes ORDER BY first_reading_us, {_PROCESS}")
    notes = [change.describe() for change in changes]
    by_run: dict[str, list[_Stretch]] = defaultdict(list)
    for process, offset_us in zip(processes, _offsets(processes), strict=True):
        stretches = _stretches(process, offset_us, changes)
        by_run[process.run] += stretches
        if not notes and abs(ahead_us := stretches[0].ahead_us) >= TOLERANCE_US:
            host, seconds = process.host, abs(ahead_us) / 1e6
            notes.append(f"The clock on {host} is {seconds:,.0f} s off that of another host.")
    database.create_from("stretches", _Stretch, [s for own in by_run.values() for s in own])
    database.run(_TIMED)
    named = " ".join(list(dict.fromkeys(notes))[:_MAX_NOTES])
    effect = "Times of day are as it showed them, and durations do not depend on it."
    return Clocks(dict(by_run), [f"{named} {effect}"] if notes else [])


def _offsets(processes: list[_Process]) -> list[int]:
    """For each process, what turns its clock's readings into steady time.

    The processes of a run on one host share a clock. So does a later run there, if the wall clock
    is as far from the monotonic one as it was at the earlier run's end: after a reboot it is not.
    """
    offsets: list[int] = []
    known: dict[tuple[object, ...], int] = {}
    began_us: dict[tuple[object, ...], int] = {}
    for process in processes:
        host, reading_us = process.host, process.first_reading_us
        own_us = process.first_us - reading_us
        offset_us = own_us
        if process.monotonic:
            offset_us = known.get((host, round(own_us / TOLERANCE_US)), own_us)
        # An engine's ranks enter a step together, whatever their hosts' wall clocks say.
        step = (process.run, process.dp_rank, process.first_step)
        peer_us = began_us.setdefault(step, reading_us + offset_us)
        if abs(reading_us + offset_us - peer_us) >= TOLERANCE_US:
            offset_us = peer_us - reading_us
        offset_us = known.setdefault((host, process.run, process.monotonic), offset_us)
        if process.monotonic and process.last_offset_us is not None:
            known[host, round(process.last_offset_us / TOLERANCE_US)] = offset_us
        offsets.append(offset_us)
    return offsets


def _stretches(process: _Process, offset_us: int, changes: list[_Change]) -> list[_Stretch]:
    ahead_us = process.first_us - process.first_reading_us - offset_us
    facts = {name: getattr(process, name) for name in _Steps.__struct_fields__}
    rest = _Stretch(**facts, offset_us=offset_us, ahead_us=ahead_us)
    stretches, key = [], tuple(facts[name] for name in _KEYS)
    for change in (each for each in changes if each.process == key):
        stretches.append(replace(rest, last_step=change.step - 1, last_us=change.previous_us))
        rest = replace(
            rest,
            first_step=change.step,
            first_us=change.time_unix_us,
            offset_us=rest.offset_us - (0 if rest.monotonic else change.change_us),
            ahead_us=rest.ahead_us + change.change_us,
        )
    return [*stretches, rest]
