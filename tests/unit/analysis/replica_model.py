"""Made-up servers whose true speed is known, saved as a launch with rollups would be."""

import json
import math
import random
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from vllm_probe.formats import layout
from vllm_probe.formats.gpu import GpuSample
from vllm_probe.formats.host import HostSample
from vllm_probe.formats.record import SCHEMA, Metadata, Record, Region
from vllm_probe.formats.rollup import encode_line
from vllm_probe.formats.scheduler import SchedulerStep
from vllm_probe.ledger.ledger import Ledger
from vllm_probe.rollups.forwards import ForwardRoller
from vllm_probe.rollups.samples import GpuRoller, HostRoller
from vllm_probe.rollups.steps import StepRoller

MINUTE_US, HOUR_US, DAY_US = 60 * 10**6, 3600 * 10**6, 86_400 * 10**6
MONDAY_US = 1_767_571_200 * 10**6  # 2026-01-05T00:00:00Z
ROLLERS = {kind.series: kind for kind in (ForwardRoller, StepRoller, HostRoller, GpuRoller)}


@dataclass
class Traffic:
    """The usual batch and context, which each step's vary around."""

    requests: float = 24
    context: float = 1500
    prefill_share: float = 0.1
    prompt: float = 600
    # One request's context, where that is longer than the others'.
    longest: int = 0
    # The tokens of each prompt that hit the prefix cache, beyond those that are computed.
    cached: int = 0


def bursts(first_us, end_us, every_us, steps):
    """The times of so many steps in a row, at each interval."""
    return [at + 20_000 * n for at in range(first_us, end_us, every_us) for n in range(steps)]


@dataclass
class Replica:
    name: str = "pod-0"
    seed: int = 0
    ranks: int = 1
    detail_every: int = 2
    traffic: Callable = lambda at_us: Traffic()
    # The factor on one rank's time in one region, at a time.
    slow: Callable = lambda at_us, rank, region: 1
    cpu_wait_share: float = 0.01
    clock_mhz: int = 1980
    launch: dict = field(default_factory=dict)
    # Without them its records have only the longest context, as those of older releases do.
    sums: bool = True

    def __post_init__(self):
        self.rng = random.Random(f"{self.name} {self.seed}")
        self.step = 0
        self.run = None

    def rows(self, times_us):
        """Yield each row, with its series and the pid that writes it."""
        next_sample_us = 0
        for at_us in times_us:
            self.run = self.run or launch_name(at_us, self.rng)
            yield from self._step(at_us)
            if at_us >= next_sample_us or at_us < next_sample_us - 800_000:
                next_sample_us = at_us + 800_000
                yield from self._samples(at_us)
            self.step += 1

    def write(self, directory, times_us, *, raw=False, rollups=True):
        """The launch folder. Without `rollups` it is as the first release wrote it."""
        lines, rollers = defaultdict(list), {}
        ledger, engine = Ledger(lambda step: None), None
        for series, pid, row in self.rows(times_us):
            if raw:
                lines[series, pid].append(encode(series, row))
            if rollups:
                if (series, pid) not in rollers:
                    keep = lines[layout.ROLLUPS, pid].append
                    rollers[series, pid] = ROLLERS[series](lambda r, k=keep: k(encode_line(r)), pid)
                rows = [row]
                if series == layout.SCHEDULER:
                    ledger.add_steps(rows)
                    rows, engine = ledger.settle(row.monotonic_us), rollers[series, pid]
                rollers[series, pid].add(rows)
        if engine:
            engine.add(ledger.settle())
        for roller in rollers.values():
            roller.flush()
        folder = self.write_launch(directory)
        for (series, pid), own in lines.items():
            layout.process_file(folder, series, self.name, pid, ".jsonl").write_bytes(b"".join(own))
        return folder

    def write_launch(self, directory):
        folder = directory / self.run
        folder.mkdir(parents=True, exist_ok=True)
        launch = {"run": self.run, "created_at": "", "host": self.name, "argv": [], "settings": {}}
        launch |= {"gpu_name": "NVIDIA H100 80GB HBM3"} | self.launch
        launch["versions"] = {"vllm": "0.32.0"} | self.launch.get("versions", {})
        flags = {"model": "made-up/model", "tensor_parallel_size": self.ranks, "max_num_seqs": 256}
        launch["flags"] = flags | self.launch.get("flags", {})
        (folder / layout.LAUNCH).write_text(json.dumps(launch))
        return folder

    def _step(self, at_us):
        rng, traffic = self.rng, self.traffic(at_us)
        decoding = max(1, round(traffic.requests * rng.lognormvariate(0, 0.35)))
        context = round(traffic.context * rng.lognormvariate(0, 0.35))
        prefill = 0
        if rng.random() < traffic.prefill_share:
            prefill = max(1, round(traffic.prompt * rng.lognormvariate(0, 0.6)))
        tokens, longest = decoding + prefill, max(context, traffic.longest)
        summed = (decoding - 1) * context + longest
        # Graphs pad a batch to a multiple of 8, so time grows in steps.
        padded = 8 * math.ceil(tokens / 8)
        # Attention also waits for its longest request.
        waits_ms = math.sqrt(longest - context) / 1000
        usual = {
            "layer.mlp": 2.4 + padded / 90,
            "layer.full_attn": 1.1 + summed / 30_000 + prefill**2 / 1e6 + waits_ms,
            "layer.norms": 0.4 + padded / 2000,
            "tp.all_reduce": 0.3 + padded / 900,
            "model.forward": 0.2,
            "step.execute": 0.3,
            "step.sample": 0.2 + decoding / 200,
        }
        shared = rng.lognormvariate(0, 0.02)
        own = [
            {
                region: ms * shared * self.slow(at_us, rank, region) * (0.97 + 0.06 * rng.random())
                for region, ms in usual.items()
            }
            for rank in range(self.ranks)
        ]
        ms = max(sum(each.values()) for each in own)
        detail = self.step % self.detail_every == 0
        for rank, times in enumerate(own):
            times["tp.all_reduce"] += ms - sum(times.values())
            facts = Metadata(
                self.run, self.name, 90 + rank, 0, 0, self.step, at_us,
                "mixed" if prefill else "decode", "cuda", detail, self._monotonic_us(at_us), 0,
                decoding + bool(prefill), prefill, decoding, longest, "none", padded, 30, 2,
            )  # fmt: skip
            facts.engine_step = self.step
            if self.sums:
                facts.decode_context, facts.prefill_attention = summed, prefill**2 // 2
            regions = _regions(times, detail)
            record = Record(SCHEMA, 1, rank, self.step, facts, regions, len(regions), 1, [], 1, 0.1)
            yield layout.RECORDS, 90 + rank, (facts, record)
        us = round(1000 * ms) + 32
        step = SchedulerStep(
            self.run, 0, self.step, at_us, self._monotonic_us(at_us), us, us, 60, 40,
            decoding + bool(prefill), 0, 0.4, decoding + bool(prefill), prefill, decoding,
            decoding, us, first_tokens_us=(us + 3000,) * bool(prefill), prompt_tokens=prefill,
        )  # fmt: skip
        step.cached_tokens = traffic.cached * bool(prefill)
        step.prompt_tokens += step.cached_tokens
        yield layout.SCHEDULER, 80, step

    def _monotonic_us(self, at_us):
        """It follows the wall clock, except when that is set back."""
        last_at_us, last_us = getattr(self, "_clocks", (at_us, 10**9))
        self._clocks = at_us, last_us + (at_us - last_at_us if at_us >= last_at_us else 20_000)
        return self._clocks[1]

    def _samples(self, at_us):
        now_us, wait_us = self._monotonic_us(at_us), round(800_000 * self.cpu_wait_share)
        for rank in range(self.ranks):
            times = at_us, now_us, 800_000, rank, 0, 800_000 - wait_us, wait_us, 0
            yield (
                layout.HOST,
                90 + rank,
                HostSample(self.run, self.name, 90 + rank, "worker", 0, *times),
            )
            gpu = GpuSample(
                run=self.run, host=self.name, tp_rank=rank, pp_rank=0, dp_rank=0,
                time_unix_us=at_us, monotonic_us=now_us + rank, uuid=f"GPU-{self.name}-{rank}",
                name="NVIDIA H100 80GB HBM3", sm_clock_mhz=self.clock_mhz, utilization_percent=95,
                throttle_reasons=["sw_thermal"] * (self.clock_mhz < 1900),
            )  # fmt: skip
            yield layout.GPU, 70, gpu


def _regions(times, detail):
    model_ms = sum(ms for name, ms in times.items() if not name.startswith("step."))
    totals = times | {"model.forward": model_ms, "step.execute": model_ms + times["step.execute"]}
    if not detail:
        times = {name: times[name] for name in ("step.execute", "step.sample")}
        times["model.forward"] = model_ms
    return {
        name: Region(1, round(totals[name], 6), round(ms, 6), round(ms / 9, 6))
        for name, ms in times.items()
    }


def launch_name(at_us, rng):
    return f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(at_us / 1e6))}-{rng.getrandbits(32):08x}"


def encode(series, row):
    if series == layout.GPU:
        return row.model_dump_json().encode() + b"\n"
    return msgspec.json.encode(row[1] if series == layout.RECORDS else row) + b"\n"


def slower(region, factor, from_us=0, until_us=math.inf, rank=None):
    """For `Replica.slow`. A region of None stands for all."""
    return lambda at_us, own_rank, own_region: (
        factor
        if region in (None, own_region) and rank in (None, own_rank) and from_us <= at_us < until_us
        else 1
    )
