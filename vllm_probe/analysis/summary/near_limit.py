"""How near the card's peak bandwidth or compute the model runs, by vLLM's own estimates."""

from collections.abc import Iterable
from typing import NamedTuple

from vllm_probe.analysis import cards
from vllm_probe.analysis.advice import Flags
from vllm_probe.analysis.read.database import Row
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.causes.finding import Finding
from vllm_probe.formats.names import ATTENTION, ATTENTION_KERNEL, MLP, MOE
from vllm_probe.wording import percent

# The regions whose self times make up each part. The step is all of them.
PARTS = {"step": (), "attention": (ATTENTION, ATTENTION_KERNEL), "mlp": (MLP, MOE)}
_PART_NAMES = {"step": "whole step", "attention": "attention", "mlp": "feed-forward"}
# Good kernels reach little more than this share of a data sheet's peak.
_NEAR_SHARE = 0.7


class Total(NamedTuple):
    """A part's sums over some steps."""

    phase: str
    part: str
    flops: float
    moved_bytes: float
    ms: float


def section(recording: Recording, phases: list[str]) -> Section:
    totals = []
    for part, regions in PARTS.items():
        self_ms = " + ".join(f"coalesce(regions['{name}'].self_ms, 0)" for name in regions)
        # In piecewise graphs the kernel is timed without the projections round it.
        blocks = [name for name in regions if name != ATTENTION_KERNEL]
        is_timed = " OR ".join(f"regions['{name}'] IS NOT NULL" for name in blocks)
        rows = recording.database.rows(f"""
            SELECT phase, sum({part}_flops::DOUBLE) AS flops, sum({part}_bytes::DOUBLE) AS moved,
                sum({self_ms or "forward_ms"}) AS ms
            FROM warm WHERE detail AND is_serving(phase) AND forward_ms IS NOT NULL
                AND {part}_flops >= 0 AND {part}_bytes >= 0 AND ({is_timed or "true"})
            GROUP BY phase""")
        totals += [Total(r["phase"], part, r["flops"], r["moved"], r["ms"]) for r in rows]
    totals.sort(
        key=lambda total: phases.index(total.phase) if total.phase in phases else len(phases)
    )
    names = {launch.gpu_name for launch in recording.launches}
    return from_totals(totals, names.pop() if len(names) == 1 else None, recording.flags)


def from_totals(totals: Iterable[Total], gpu_name: str | None, flags: Flags) -> Section:
    """`totals` begin with those of the main phase."""
    card = cards.card_named(gpu_name)
    peak_gb, peak_tflops = (
        (card.gb_per_sec, cards.peak_tflops(card, flags)) if card else (None, None)
    )
    rows = []
    for phase, part, flops, moved_bytes, ms in totals:
        if moved_bytes > 0 and ms >= 1e-6:
            gb_per_sec, tflops = moved_bytes / ms / 1e6, flops / ms / 1e9
            rows.append(
                {
                    "phase": phase,
                    "part": part,
                    "gb_per_sec": gb_per_sec,
                    "tflops": tflops,
                    "bandwidth_share": peak_gb and gb_per_sec / peak_gb,
                    "compute_share": peak_tflops and tflops / peak_tflops,
                }
            )
    if not rows:
        return Section({"near_limit": None})
    data = {
        "estimated": True,
        "gpu_name": gpu_name,
        "peak_gb_per_sec": peak_gb,
        "peak_tflops": peak_tflops,
        "parts": rows,
    }
    found = [_finding(rows[0], data)] if card and rows[0]["part"] == "step" else []
    return Section({"near_limit": data}, found, _table(rows, bool(card)), _lines(data))


def _finding(step: Row, data: Row) -> Finding:
    by_compute = (step["compute_share"] or 0) > step["bandwidth_share"]
    share = step["compute_share" if by_compute else "bandwidth_share"]
    text = (
        f"By vLLM's estimate, a {step['phase']} step reaches {share:.0%} of the card's peak "
        f"{'compute' if by_compute else 'memory bandwidth'}."
    )
    if share > 1:
        text += " That cannot be, so the estimate is too high for this model."
    elif share >= _NEAR_SHARE:
        text += " Tuning the kernels can gain little. " + (
            "FP8 or more GPUs would help."
            if by_compute
            else "Smaller weights or an FP8 KV cache would shorten it; a larger batch would give "
            "more tokens for it."
        )
    elif data["peak_tflops"]:
        text += " So the card is not the limit, and tuning can help."
    return Finding("near_limit", text, problem=False)


def _rate(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 1 else 3 if value >= 0.01 else 4}f}"


def _table(rows: list[Row], has_peaks: bool) -> Table:
    shares = ("bandwidth_share", "compute_share") * has_peaks
    return Table(
        "How near the limit (estimate)" if has_peaks else "Rates (estimate)",
        ("phase", "part", "GB/s", "TFLOP/s", *("of bandwidth", "of compute") * has_peaks),
        [
            (
                row["phase"],
                _PART_NAMES[row["part"]],
                _rate(row["gb_per_sec"]),
                _rate(row["tflops"]),
                *(percent(row[key]) for key in shares),
            )
            for row in rows
        ],
    )


def _lines(data: Row) -> list[str]:
    text = "The bytes and FLOPs are vLLM's estimates for one rank, and the times are measured."
    if not data["peak_gb_per_sec"]:
        return [text + f" The peaks of {data['gpu_name']} are not known." * bool(data["gpu_name"])]
    text += f" {data['gpu_name']} peaks at {data['peak_gb_per_sec']:,.0f} GB/s"
    if data["peak_tflops"]:
        return [f"{text} and {data['peak_tflops']:,.0f} TFLOP/s."]
    return [f"{text}. Its peak compute in this model's precision is not known."]
