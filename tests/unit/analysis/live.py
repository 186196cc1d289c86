"""Replays a simulated engine through the parts that run in a server, in the server's batches."""

import json
import math
import os
from collections import defaultdict
from itertools import groupby
from types import SimpleNamespace

import msgspec

from tests.unit.analysis.engine_model import BOOT_US
from tests.unit.analysis.workload import START_US
from vllm_probe.agent.ledger import LiveLedger
from vllm_probe.agent.metrics.counters import Counters
from vllm_probe.agent.metrics.engine import EngineMetrics
from vllm_probe.agent.metrics.exposition import Reading, StateCollector
from vllm_probe.agent.metrics.ledger import count_totals
from vllm_probe.agent.segment import Level, Segment
from vllm_probe.analysis.read.paths import read_launch
from vllm_probe.causes.flags import Flags
from vllm_probe.formats import layout
from vllm_probe.formats.record import Metadata, Record
from vllm_probe.formats.rollup import encode_line
from vllm_probe.formats.totals import Totals
from vllm_probe.ledger.added import figures_of
from vllm_probe.ledger.counting import count_deliveries
from vllm_probe.ledger.step import of_host_sample
from vllm_probe.rollups.forwards import ForwardRoller, forward_ms
from vllm_probe.rollups.samples import DeliveryRoller, HostRoller
from vllm_probe.rollups.steps import StepRoller

BATCH_US = 800_000


def replay(served):
    """Add the rollups and the state file that the server would have left. Returns its /metrics."""
    (engine,), folder, counters, saved = served.engines, served.folder, Counters(), []
    kinds = (ForwardRoller, StepRoller, HostRoller, DeliveryRoller)
    rollers = {kind.series: kind(saved.append, 90) for kind in kinds}
    worker = SimpleNamespace(segment=Segment.private())
    peers = SimpleNamespace(own=worker)
    rollups = SimpleNamespace(add=lambda series, rows: rollers[series].add(rows))
    outputs = SimpleNamespace(counters=counters, rollups=rollups)
    slo = Flags.of_launch(read_launch(folder)).targets
    ledger, metrics = (
        LiveLedger(engine.facts(), [worker], peers, outputs, lambda: [worker], slo),
        EngineMetrics(counters, engine.facts()),
    )
    ledger.read_flags(folder)

    arrivals, samples = defaultdict(list), defaultdict(list)
    for request in engine.all_requests:
        row = engine.request_row(request)
        arrivals[(row.monotonic_us + row.queued_us) // BATCH_US].append(row)
    for sample in engine.samples:
        samples[(sample.monotonic_us + sample.period_us) // BATCH_US].append(sample)
    ended = groupby(
        zip(engine.rows, engine.records, strict=True), lambda pair: _end_us(pair[0]) // BATCH_US
    )
    steps = {batch: list(pairs) for batch, pairs in ended}
    for batch in range(BOOT_US // BATCH_US, 1 + max(*steps, *samples)):
        ledger.add_requests(arrivals[batch])
        for each in engine.deliveries:
            if (each.monotonic_us + each.late_us) // BATCH_US == batch:
                worker.segment.late.post(0, each.monotonic_us, each.late_us)
                worker.segment.levels[Level.HANDED_ON_US] = each.monotonic_us
        for sample in samples[batch]:
            worker.segment.post(of_host_sample(sample, sample.monotonic_us))
        rollups.add(layout.HOST, samples[batch])
        rows = [row for row, _ in steps.get(batch, ())]
        for row, record in steps.get(batch, ()):
            facts, record = (
                msgspec.convert(record["metadata"], Metadata),
                msgspec.convert(record, Record),
            )
            worker.segment.forward_us.put(row.step, 1000 * forward_ms(record.regions))
            worker.segment.post_figures(figures_of(facts, record.regions))
            rollups.add(layout.RECORDS, [(facts, record)])
        ledger.add_steps(rows)
        metrics.count_steps(rows)
        if rows:
            ledger.settle(_end_us(rows[-1]))
    ledger.settle(math.inf)
    rollups.add(layout.DELIVERIES, engine.deliveries)
    count_totals(counters, count_deliveries(Totals(), engine.deliveries), metrics.ranks)
    for roller in rollers.values():
        roller.flush()
    (folder / "rollups-node-a-90.jsonl").write_bytes(b"".join(map(encode_line, saved)))
    process = {
        "role": "worker",
        "host": "node-a",
        "pid": 90,
        "tp_rank": 0,
        "pp_rank": 0,
        "dp_rank": 0,
    }
    state = {"run": folder.name, "time_unix_us": START_US, "process": process}
    state = json.dumps(state | {"metrics": counters.samples()}).encode()
    (folder / "state-node-a-90.json").write_bytes(state)
    # The launch ended long ago, so `top` shows all of it.
    for path in (folder, *folder.iterdir()):
        os.utime(path, (START_US / 1e6,) * 2)
    return StateCollector(lambda: [Reading(state, True, 0.0, 0.0)], _raise).text()


def _end_us(row):
    return row.monotonic_us + row.elapsed_us


def _raise(error):
    raise error
