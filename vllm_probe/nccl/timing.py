"""One point of an all-reduce curve, measured or imported."""

from typing import NamedTuple


class Timing(NamedTuple):
    size_bytes: int
    seconds: float
    # None where the sums were not checked.
    sums_correct: bool | None
    # As another tool printed it, so that both show the same figure.
    busbw_gb_per_sec: float | None = None
