"""Samples every rank's GPU through NVML, for the metrics and the launch folder."""

import time
from dataclasses import dataclass
from functools import partial

from vllm_probe.agent.features import Feature
from vllm_probe.agent.jobs import Threads
from vllm_probe.agent.outputs import Outputs
from vllm_probe.agent.peers import Member
from vllm_probe.agent.series import Rows
from vllm_probe.agent.thread import AgentThread
from vllm_probe.agent.writer import Writer
from vllm_probe.formats import layout
from vllm_probe.formats.gpu import GpuSample
from vllm_probe.gpu.nvml import THROTTLE_REASONS, GpuLostError, GpuReader


@dataclass
class _Gpu:
    member: Member
    run: str
    host: str
    uuid: str
    ranks: tuple[int, int, int]
    reader: GpuReader | None = None
    lost: bool = False


class GpuSampler:
    """The node's monitor calls it, on the agent's thread."""

    def __init__(
        self, outputs: Outputs, thread: AgentThread, threads: Threads, feature: Feature
    ) -> None:
        self._feature = feature
        self._counters = outputs.counters
        self._folder = outputs.folder
        self._rollups = outputs.rollups
        self._log = outputs.log
        self._thread = thread
        # NVML can block for seconds on a failing GPU.
        self._writer = Writer("gpu", self._feature, threads)
        self._gpus: dict[Member, _Gpu] = {}

    def follow(self, members: list[Member]) -> None:
        """Sample the GPUs of these processes from now on, and no others."""
        gpus = {member: self._gpus.get(member) or _gpu_of(member) for member in members}
        for member, gpu in self._gpus.items():
            if member not in gpus:
                self._writer.put(self._feature, partial(self._forget, gpu))
        self._gpus = {member: gpu for member, gpu in gpus.items() if gpu}

    def sample(self, *, save: bool) -> None:
        """Take a reading of each, unless the last ones are still not back."""
        if not self._writer.busy:
            for gpu in self._gpus.values():
                self._writer.put(self._feature, partial(self._sample, gpu, save))

    def _forget(self, gpu: _Gpu) -> None:
        self._counters.clear_gauges(gpu.ranks)
        if gpu.lost:
            self._counters.set("gpu_lost", (gpu.uuid,), 1, gpu.ranks)

    def _sample(self, gpu: _Gpu, save: bool) -> None:
        try:
            gpu.reader = gpu.reader or GpuReader(gpu.uuid)
            readings = gpu.reader.read()
        except GpuLostError as why:
            if not gpu.lost:
                gpu.lost = True
                self._forget(gpu)
                self._log.error(
                    f"NVML cannot reach rank {gpu.ranks[0]}'s GPU, {gpu.uuid}: {why}. Look for "
                    "Xid lines in this node's dmesg, and take it out of service."
                )
            return
        if gpu.lost:
            gpu.lost = False
            self._forget(gpu)
        tp_rank, pp_rank, dp_rank = gpu.ranks
        sample = GpuSample(
            run=gpu.run,
            host=gpu.host,
            tp_rank=tp_rank,
            pp_rank=pp_rank,
            dp_rank=dp_rank,
            time_unix_us=time.time_ns() // 1000,
            monotonic_us=time.perf_counter_ns() // 1000,
            **readings,
        )
        if save:
            line = sample.model_dump_json().encode() + b"\n"
            self._folder.append(layout.GPU, line, Rows.since(sample.time_unix_us))
            self._thread.put(self._feature, partial(self._rollups.add, layout.GPU, [sample]))
        for name, labels, value in _metrics(sample):
            self._counters.set(name, labels, value, gpu.ranks)


def _gpu_of(member: Member) -> _Gpu | None:
    state = member.state()
    if state is None or not state.process.gpu_uuid:
        return None
    process = state.process
    ranks = process.tp_rank or 0, process.pp_rank or 0, process.dp_rank or 0
    return _Gpu(member, state.run, process.host, state.process.gpu_uuid, ranks)


def _metrics(sample: GpuSample) -> list[tuple[str, tuple[str, ...], float | None]]:
    uuid, throttled = sample.uuid, sample.throttle_reasons
    return [
        ("gpu_clock_hertz", (uuid,), sample.sm_clock_mhz and sample.sm_clock_mhz * 1e6),
        ("gpu_temperature_celsius", (uuid,), sample.temperature_celsius),
        ("gpu_power_watts", (uuid,), sample.power_watts),
        ("gpu_ecc_errors_total", (uuid, "corrected"), sample.ecc_corrected),
        ("gpu_ecc_errors_total", (uuid, "uncorrected"), sample.ecc_uncorrected),
        # Unlike torch's figures, this includes a KV cache that is outside torch's allocator.
        ("device_memory_bytes", ("used",), sample.used_memory_bytes),
        *(
            (
                "gpu_throttled",
                (uuid, reason),
                None if throttled is None else int(reason in throttled),
            )
            for reason in THROTTLE_REASONS
        ),
    ]
