"""The one rule for what counts as a slow forward, in the server and in every report."""

DEFAULT_THRESHOLD_S = 0.1
# The server's threshold is high because it saves a stack for each slow forward. A report only
# lists them, and must show a 40 ms step where 5 ms is usual.
REPORT_THRESHOLD_S = 0.001
# From here on, a step's wait in the API server counts as a delay and not as jitter.
API_DELAY_FROM_US = round(DEFAULT_THRESHOLD_S * 1e6)
TIMES_TYPICAL = 3
NEW_SHAPE_S = 1.0
# A report needs so many forwards of a shape to know its typical time.
MIN_ALIKE = 5


def slow_from_s(typical_s: float | None, threshold_s: float = DEFAULT_THRESHOLD_S) -> float:
    """The time from which a forward is slow, given what similar batches typically take.

    It must take three times as long as they do, and at least the threshold longer. With no
    similar batch to go by, it must take a second.
    """
    if typical_s is None:
        return max(NEW_SHAPE_S, threshold_s)
    return max(TIMES_TYPICAL * typical_s, typical_s + threshold_s)


def is_slow(us: float, typical_us: float) -> bool:
    """`slow_from_s`, at the reports' threshold."""
    return us >= TIMES_TYPICAL * typical_us and us >= typical_us + 1e6 * REPORT_THRESHOLD_S
