"""Rolls up the samples of the host and of the GPUs, and an API server's late deliveries."""

from vllm_probe.formats import layout
from vllm_probe.formats.delivery import Delivery
from vllm_probe.formats.gpu import GpuSample
from vllm_probe.formats.host import HostSample
from vllm_probe.formats.rollup import ApiDelays, Gpus, GpuTotals, HostTimes, Source
from vllm_probe.ledger.counting import count_deliveries
from vllm_probe.ledger.slow_rule import API_DELAY_FROM_US
from vllm_probe.ledger.step import cpu_wait_us
from vllm_probe.rollups.roller import Roller

# An idle GPU lowers its clock by design, so only busy samples are judged.
_BUSY_PERCENT = 30


class HostRoller(Roller[HostSample]):
    series = layout.HOST
    _totals: HostTimes

    @staticmethod
    def position(row: HostSample) -> int:
        return row.monotonic_us

    @staticmethod
    def began_us(row: HostSample) -> int:
        return row.time_unix_us

    @staticmethod
    def length_us(row: HostSample) -> int:
        return row.period_us

    def source(self, row: HostSample) -> Source:
        return Source(row.run, row.dp_rank, row.pp_rank or 0, row.tp_rank or 0, row.host, row.pid)

    def _count(self, rows: list[HostSample]) -> None:
        totals = self._totals
        for row in rows:
            totals.role = row.role
            totals.suspended_us += row.suspended_us
            if row.cpu_wait_us is not None:
                totals.lost_us += cpu_wait_us(row)
                totals.measured_us += row.period_us
                totals.cpu_wait_us += row.cpu_wait_us
                totals.throttled_us += row.throttled_us or 0


class DeliveryRoller(Roller[Delivery]):
    series = layout.DELIVERIES
    _totals: ApiDelays

    @staticmethod
    def position(row: Delivery) -> int:
        return row.monotonic_us + row.late_us

    @staticmethod
    def began_us(row: Delivery) -> int:
        return row.time_unix_us

    @staticmethod
    def length_us(row: Delivery) -> int:
        return row.late_us

    def source(self, row: Delivery) -> Source:
        """One API server hands on the tokens of every engine."""
        return Source(row.run, pid=self._pid)

    def _count(self, rows: list[Delivery]) -> None:
        for row in rows:
            self._totals.max_late_us = max(self._totals.max_late_us, row.late_us)
            if row.added_us >= API_DELAY_FROM_US:
                self._totals.added.add(row.added_us / 1000, row.outputs)
        count_deliveries(self._totals.ledger, rows)


class GpuRoller(Roller[GpuSample]):
    series = layout.GPU
    _totals: Gpus

    @staticmethod
    def position(row: GpuSample) -> int:
        return row.monotonic_us or row.time_unix_us

    @staticmethod
    def began_us(row: GpuSample) -> int:
        return row.time_unix_us

    @staticmethod
    def length_us(row: GpuSample) -> int:
        return 0

    def source(self, row: GpuSample) -> Source:
        """One process samples all the GPUs of a node."""
        return Source(row.run, host=row.host, pid=self._pid)

    def _count(self, rows: list[GpuSample]) -> None:
        for row in rows:
            count_gpu_sample(self._totals, row)


def count_gpu_sample(gpus: Gpus, sample: GpuSample) -> None:
    ranks = sample.dp_rank, sample.pp_rank, sample.tp_rank
    gpu = gpus.by_uuid.setdefault(sample.uuid, GpuTotals(sample.name, ranks))
    gpu.samples += 1
    if sample.temperature_celsius is not None:
        hottest = max(gpu.max_temperature_celsius or 0, sample.temperature_celsius)
        gpu.max_temperature_celsius = hottest
    if sample.ecc_uncorrected is not None:
        gpu.max_ecc_uncorrected = max(gpu.max_ecc_uncorrected or 0, sample.ecc_uncorrected)
    load = sample.utilization_percent
    if sample.throttle_reasons or load is None or load >= _BUSY_PERCENT:
        gpu.busy += 1
        gpu.throttled += bool(sample.throttle_reasons)
        for reason in sample.throttle_reasons or ():
            gpu.reasons[reason] = gpu.reasons.get(reason, 0) + 1
        if sample.sm_clock_mhz is not None:
            gpu.clocks_mhz[sample.sm_clock_mhz] = gpu.clocks_mhz.get(sample.sm_clock_mhz, 0) + 1
