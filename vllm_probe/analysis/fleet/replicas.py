"""Finds the replicas in folders, per-pod directories, logs and archives. Each engine is one."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_probe.analysis.history.captures import Captured, captures_of
from vllm_probe.analysis.history.sums import RollupSums
from vllm_probe.analysis.read.archive_names import with_archive_names
from vllm_probe.analysis.read.blocks import Damage, read_blocks
from vllm_probe.analysis.read.errors import STDIN
from vllm_probe.analysis.read.history import History, SavedLaunch, extent, within
from vllm_probe.analysis.read.losses import describe_losses, find_losses
from vllm_probe.analysis.read.paths import Inputs
from vllm_probe.analysis.read.reader import flags_of
from vllm_probe.analysis.read.recording import Progress
from vllm_probe.analysis.read.rollups import rollups_of_log
from vllm_probe.analysis.read.selection import ALL_TIME, Period, Selection
from vllm_probe.causes.flags import Flags
from vllm_probe.formats import layout
from vllm_probe.formats.launch import Launch
from vllm_probe.formats.rollup import HOUR_S, Rollup
from vllm_probe.rollups.merging import counted_once

_HOUR_US = HOUR_S * 10**6
# vLLM's own line, as it starts an engine. JSON logs may escape its quotes.
_MODEL = re.compile(rb"engine \(v?[\w.+]+\) with config: model=(?:'|\\u0027)([^'\\]{1,300})")


@dataclass(eq=False)
class Replica:
    name: str
    run: str
    dp_rank: int
    totals: RollupSums
    # None for one that is known only from a log, which has only some of its steps.
    launch: Launch | None
    model: str | None
    # With all of the launch's rollups, since a capture may be from before the period.
    captured: Captured
    flags: Flags
    folders: Sequence[Path]

    @property
    def card(self) -> str | None:
        return (self.launch and self.launch.gpu_name) or next(
            (gpu.name for gpu in self.totals.gpus), None
        )

    @property
    def layout(self) -> tuple[int, int]:
        """Its TP and PP size."""
        flags, sources = (
            self.launch.flags if self.launch else {},
            self.totals.by_source(layout.RECORDS),
        )
        return (
            flags.get("tensor_parallel_size") or 1 + max(source.tp_rank for source in sources),
            flags.get("pipeline_parallel_size") or 1 + max(source.pp_rank for source in sources),
        )


@dataclass
class _Found:
    """One run in one place. A run that spans nodes is found in several."""

    place: str
    rollups: list[Rollup]
    launch: Launch | None
    model: str | None
    folders: Sequence[Path] = ()


def find_replicas(
    history: History, selection: Selection, notes: list[str], progress: Progress | None
) -> tuple[list[Replica], Period]:
    """Without a period, those that ran last in each place, and the last hour of each.

    Also returns the period that the selection stands for.
    """
    notes += history.inputs.notes
    logs = {path: rollups_of_log(path, notes) for path in history.inputs.files}
    if empty := [str(path) for path, rollups in logs.items() if not rollups]:
        notes.append(f"Left out, as they hold no automatic record: {', '.join(empty[:5])}.")
    period = history.period(selection, notes, extent(r for own in logs.values() for r in own))
    found: dict[str, list[_Found]] = defaultdict(list)
    for number, server in enumerate(history.servers):
        if progress:
            progress(number, len(history.servers))
        for run, each in _of_server(server, period, notes):
            found[run].append(each)
    for path, rollups in logs.items():
        for run, each in _of_log(path, rollups, period):
            # A log repeats some of its folder's records.
            if not any(other.launch for other in found[run]):
                found[run].append(each)
    replicas = [each for run, places in found.items() for each in _engines(run, places, period)]
    replicas = _named_apart(replicas)
    for replica in replicas:
        notes += [f"{replica.name}: {text}" for text in describe_losses(replica.totals.losses)]
    return replicas, period


def place_of(server: list[SavedLaunch]) -> str:
    folder = server[-1].folders[0].absolute()
    return _short_name(folder.parent if layout.LAUNCH_FOLDER.fullmatch(folder.name) else folder)


def _of_server(
    server: list[SavedLaunch], period: Period, notes: list[str]
) -> list[tuple[str, _Found]]:
    """Replicas can share a directory. One that had ended when the newest began was replaced."""
    place, wanted = place_of(server), period
    if period == ALL_TIME:
        newest = next(filter(None, (each.held for each in reversed(server))), None)
        wanted = Period(newest.first_us, ALL_TIME.last_us) if newest else period
    running = [each for each in server if each.overlaps(wanted)]
    if not running:
        notes.append(f"Left out, as it served no forward then: {place}.")
    found = []
    for each in running:
        assert each.held is not None
        last_hour = Period(each.held.last_us - _HOUR_US, each.held.last_us)
        rollups = each.rollups(last_hour if period == ALL_TIME else period)
        notes += each.notes
        model = each.launch.flags.get("model") if each.launch else None
        runs = {r.source.run for r in rollups if r.series == layout.RECORDS}
        one = _Found(place, rollups, each.launch, model and str(model), each.folders)
        found += [(run, one) for run in runs]
    return found


def _short_name(directory: Path) -> str:
    """A pod's directory, and not the probe's default one inside it."""
    shown = Path(with_archive_names(str(directory)))
    return shown.parent.name if shown.name == "vllm-probe" else shown.name


def _of_log(path: Path, rollups: list[Rollup], period: Period) -> list[tuple[str, _Found]]:
    by_run = defaultdict(list)
    for rollup in rollups:
        by_run[rollup.source.run].append(rollup)
    # A pod keeps its name through restarts, so only its latest run is the present one.
    latest = {
        own[0].source.host: own for own in sorted(by_run.values(), key=lambda own: own[-1].last_us)
    }
    models = set() if str(path) == STDIN or not path.is_file() else _models_in(path)
    model = models.pop() if len(models) == 1 else None
    return [
        (run, _Found(path.name, own, None, model))
        for run, own in by_run.items()
        if period != ALL_TIME or own[-1].last_us >= latest[own[0].source.host][0].first_us
    ]


def _models_in(path: Path) -> set[str]:
    found = (name for block in read_blocks(path, Damage()) for name in _MODEL.findall(block))
    return {name.decode(errors="replace") for name in found}


def _engines(run: str, places: list[_Found], period: Period) -> list[Replica]:
    rollups = counted_once(rollup for place in places for rollup in place.rollups)
    of_run = [rollup for rollup in rollups if rollup.source.run == run]
    held = extent(of_run)
    if period == ALL_TIME and held:
        period = Period(held.last_us - _HOUR_US, ALL_TIME.last_us)
    rollups = within(rollups, period)
    dp_ranks = {
        r.source.dp_rank for r in rollups if (r.series, r.source.run) == (layout.RECORDS, run)
    }
    first, replicas = places[0], []
    for dp_rank in sorted(dp_ranks):
        own = [
            r
            for r in rollups
            if r.series == layout.GPU or (r.source.run, r.source.dp_rank) == (run, dp_rank)
        ]
        name = f"{first.place} DP{dp_rank}" if len(dp_ranks) > 1 else first.place
        folders = [folder for place in places for folder in place.folders]
        totals = RollupSums(own, dp_rank, find_losses(folders, period, own if folders else ()))
        captured = Captured(
            captures_of(folders, dp_rank),
            [rollup for rollup in of_run if rollup.source.dp_rank == dp_rank],
        )
        flags = flags_of(Inputs(folders))
        replicas.append(
            Replica(name, run, dp_rank, totals, first.launch, first.model, captured, flags, folders)
        )
    return replicas


def _named_apart(replicas: list[Replica]) -> list[Replica]:
    """Where a place holds several, each goes by its host, or else by its run."""
    for naming in (_by_host, _by_run):
        names = Counter(replica.name for replica in replicas)
        replicas = [r if names[r.name] == 1 else replace(r, name=naming(r)) for r in replicas]
    return replicas


def _by_host(replica: Replica) -> str:
    return replica.totals.first_ranks[0].host + _engine_suffix(replica)


def _by_run(replica: Replica) -> str:
    return replica.run + _engine_suffix(replica)


def _engine_suffix(replica: Replica) -> str:
    return f" DP{replica.dp_rank}" if replica.name.endswith(f" DP{replica.dp_rank}") else ""
