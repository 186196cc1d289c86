"""Measures an all-reduce and grades it against healthy hardware."""

from vllm_probe.nccl.reference import expected_bandwidth, nccl_bandwidth_check
from vllm_probe.nccl.text import describe

__all__ = ["describe", "expected_bandwidth", "nccl_bandwidth_check"]
