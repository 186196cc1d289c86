"""Measures an all-reduce and grades it against healthy hardware."""

from vllm_probe.nccl.reference import expected_bandwidth, nccl_bandwidth_check

__all__ = ["expected_bandwidth", "nccl_bandwidth_check"]
