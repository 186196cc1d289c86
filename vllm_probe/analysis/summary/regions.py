"""Where a forward's time goes, and how much of it this configuration cannot time."""

from msgspec import Struct

from vllm_probe.analysis.read.database import Database
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.summary.phases import Phases
from vllm_probe.analysis.summary.region_names import region_name
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.causes.finding import Finding
from vllm_probe.formats.launch import Visibility
from vllm_probe.formats.names import EMBED, FINAL_NORM, NORMS
from vllm_probe.wording import counted, duration, milliseconds, percent, whole

_MAX_REGIONS = 2000
_MAX_LAYERS_SHOWN = 8
_UNATTRIBUTED_SHARE = 0.5
CONTAINERS = ("model.forward", "step.execute")


class RegionTime(Struct):
    """A region's means over the forwards of one phase."""

    phase: str
    region: str
    forwards: int
    calls: float
    total_ms: float
    self_ms: float | None
    host_ms: float | None
    share: float | None
    scaled: bool
    per_layer: bool


class Basis(Struct):
    """The forwards that the main phase's shares come from."""

    detail: bool
    forwards: int
    p50_ms: float | None
    first_step: int | None = None
    last_step: int | None = None


class Seen(Struct):
    """What this configuration can time, and how much of the model's time that leaves unnamed."""

    phase: str | None
    basis: Basis | None
    scaled: list[str]
    unattributed_share: float | None = None
    mode: str | None = None
    visible: list[str] | None = None
    hidden: list[str] | None = None
    advice: list[str] = []


class Regions(Struct):
    regions: list[RegionTime]
    visibility: Seen


def section(recording: Recording, phases: Phases, per_call: bool) -> Section[Regions]:
    """`per_call` is for `[BI100_PROFILE] name ms` lines, which timer_lines.py shows."""
    rows = _query(recording.database, list(phases.phases))
    bases = recording.database.read(
        Basis,
        "SELECT * REPLACE (detail OR NOT automatic AS detail) FROM bases WHERE phase = $phase",
        phase=phases.main,
    )
    described = describe(rows, recording.visibility, phases.main, next(iter(bases), None))
    return Section(described.data) if per_call else described


def describe(
    rows: list[RegionTime], said: Visibility | None, phase: str | None, basis: Basis | None
) -> Section[Regions]:
    seen = Seen(phase, basis, sorted({row.region for row in rows if row.scaled}))
    if said:
        seen.mode, seen.advice = said.mode, said.advice
        seen.visible, seen.hidden = said.visible, said.hidden
    model = next((row for row in rows if (row.phase, row.region) == (phase, "model.forward")), None)
    # Between detail forwards no layer is timed. That is no blind spot of the mode.
    blind = basis and (basis.detail or seen.hidden)
    if blind and model and model.self_ms is not None and model.total_ms:
        seen.unattributed_share = round(model.self_ms / model.total_ms, 6)
    return Section(Regions(rows, seen), _findings(rows, seen), _table(rows), _lines(rows, seen))


def _query(database: Database, phases: list[str]) -> list[RegionTime]:
    """Each phase's regions, over its detail forwards if it has any, and without its cold first."""
    database.run("""
        CREATE OR REPLACE TABLE bases AS
        WITH kinds AS (
            SELECT phase, detail, firsts.id IS NULL AS is_warm, sum(forward_ms) AS basis_ms,
                count(*) AS forwards, median(forward_ms) AS p50_ms, min(step) AS first_step,
                max(step) AS last_step, bool_and(automatic) AS automatic
            FROM forwards LEFT JOIN (SELECT id FROM firsts) firsts USING (id) GROUP BY ALL
        )
        FROM kinds
        QUALIFY row_number() OVER (PARTITION BY phase ORDER BY detail DESC, is_warm DESC) = 1;
        CREATE OR REPLACE VIEW basis AS
        SELECT phase, kind, regions, basis_ms FROM forwards JOIN bases USING (phase, detail)
        WHERE NOT is_warm OR id NOT IN (SELECT id FROM firsts)""")
    return database.read(
        RegionTime,
        f"""
        WITH means AS (
            SELECT phase, region, count(*) AS forwards, avg(count) AS calls,
                avg(total_ms) AS total_ms, avg(self_ms) AS self_ms, avg(host_ms) AS host_ms,
                CASE WHEN NOT is_per_layer(region) AND bool_and(kind = 'record')
                    THEN coalesce(sum(self_ms), sum(total_ms)) / nullif(max(basis_ms), 0)
                END AS share,
                count(timed_count) > 0 AS scaled, is_per_layer(region) AS per_layer
            FROM regions_of(basis) GROUP BY phase, region
        )
        FROM means WHERE phase = 'unknown' OR list_contains($phases::VARCHAR[], phase)
        ORDER BY list_position($phases::VARCHAR[], phase), per_layer,
            coalesce(self_ms, total_ms) DESC, region
        LIMIT {_MAX_REGIONS}""",
        phases=phases,
    )


def _findings(rows: list[RegionTime], seen: Seen) -> list[Finding]:
    found = []
    largest = [
        f"{region_name(row.region)} {row.share:.0%}"
        for row in rows
        if row.phase == seen.phase and row.region not in CONTAINERS and (row.share or 0) >= 0.05
    ]
    if largest:
        text = f"The largest parts of a forward: {', '.join(largest[:4])}."
        found.append(Finding("regions", text, problem=False))
    if (seen.unattributed_share or 0) >= _UNATTRIBUTED_SHARE:
        text = f"{seen.unattributed_share:.0%} of model.forward is not attributed to a region"
        text += f" in this mode ({seen.mode})." if seen.mode else "."
        found.append(Finding("visibility", " ".join([text, *seen.advice[:1]]), problem=False))
    return found


def _table(rows: list[RegionTime]) -> Table:
    shown = []
    for phase in dict.fromkeys(row.phase for row in rows):
        own = [row for row in rows if row.phase == phase]
        shown += [row for row in own if not row.per_layer]
        shown += [row for row in own if row.per_layer][:_MAX_LAYERS_SHOWN]
    return Table(
        "Regions, mean per forward",
        ("phase", "region", "self ms", "share", "total ms", "host ms", "calls", "samples"),
        [
            (
                row.phase,
                row.region + (" (scaled)" if row.scaled else ""),
                milliseconds(row.self_ms),
                percent(row.share),
                milliseconds(row.total_ms),
                milliseconds(row.host_ms),
                f"{round(row.calls, 1):g}",
                whole(row.forwards),
            )
            for row in shown
        ],
    )


def _lines(rows: list[RegionTime], seen: Seen) -> list[str]:
    """What the regions do and do not show."""
    lines = []
    if (basis := seen.basis) and not basis.detail:
        lines.append(f"No {seen.phase} forward here was timed in detail, so none has layer times.")
    elif basis and basis.p50_ms is not None and basis.first_step is not None:
        lines.append(
            f"The {seen.phase} shares are from {counted(basis.forwards, 'forward')} timed in "
            f"detail, between steps {basis.first_step:,} and {basis.last_step:,}, with a "
            f"median of {duration(basis.p50_ms)}."
        )
    if seen.mode is not None:
        visible = ", ".join(seen.visible or ()) or "only hand-placed timers"
        lines.append(f"In this mode ({seen.mode}) the probe sees {visible}.")
        if seen.hidden:
            lines.append(f"It cannot see {', '.join(seen.hidden)}.")
    if seen.unattributed_share is not None:
        share = percent(seen.unattributed_share)
        lines.append(f"Unattributed: {share} of model.forward in {seen.phase}.")
    if any(row.region == NORMS for row in rows):
        lines.append(
            f"In compiled code, {NORMS} is all that runs between two blocks. {EMBED} and "
            f"{FINAL_NORM} are all before the first and after the last, with the host's time to "
            "enter and leave that code."
        )
    if seen.scaled:
        lines.append(f"Scaled up from a few layers inside a CUDA graph: {', '.join(seen.scaled)}.")
    if any(row.self_ms is None and row.share is not None for row in rows):
        lines.append("These records have no self times, so the shares of nested regions overlap.")
    return [*lines, *seen.advice]
