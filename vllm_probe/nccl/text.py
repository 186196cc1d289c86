"""Formats a check's result for the log and the terminal."""

from decimal import Decimal

from vllm_probe.formats.check import Check


def describe(check: Check) -> str:
    """One line for a log, and one more for each likely cause."""
    facts = ["1 rank" if check.world_size == 1 else f"{check.world_size} ranks"]
    # A test that failed at once may not have listed its ranks.
    facts = [fact for fact in (check.world_size and facts[0], check.gpu, check.link) if fact]
    if check.latency_us is not None:
        facts.append(f"{check.latency_us:.0f} us at {size_text(check.sizes[0].bytes)}")
    for size in check.sizes[-1:]:
        facts.append(f"{size.busbw_gb_per_sec:.2f} GB/s on the bus at {size_text(size.bytes)}")
    what = "TP all-reduce" if check.source == "server" else "All-reduce"
    lines = [f"{what} check: {check.status} ({', '.join(facts)}). {check.reason}"]
    return "\n".join(lines + [f"  - {cause}" for cause in check.likely_causes])


def size_text(size_bytes: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size_bytes >> shift:
            return f"{round(size_bytes / (1 << shift), 1):g} {unit}"
    return f"{size_bytes} B"


def ratio_text(ratio: float) -> str:
    """Rounded down, so that 0.799 never reads as 80% beside MINOR."""
    return f"{int(Decimal(repr(ratio)) * 100)}%"
