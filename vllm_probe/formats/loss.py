"""The rows that one process could not save, and when. docs/formats.md explains each key."""

from typing import Literal

from vllm_probe.formats.base import Saved

LossReason = Literal["disk_full", "disk_error", "disk_slow", "deleted", "overload"]

# Losses that are no further apart are one, to the process that saves them and to a report.
JOIN_US = 2_000_000


class Loss(Saved):
    # One of layout.SERIES, or `rollups`.
    series: str
    rows: int
    # A LossReason. A later release may have more.
    reason: str
    # The wall-clock period that the rows were about.
    first_us: int
    last_us: int


class Losses(Saved):
    format_version: Literal[1] = 1
    losses: list[Loss] = []  # noqa: RUF012
