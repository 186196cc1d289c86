"""How near the card's peak bandwidth or compute the model runs, by vLLM's own estimates."""

from collections.abc import Iterable, Mapping

import msgspec

from vllm_probe.analysis import cards
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.summary.limits import idle_while_preparing
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.causes.finding import Finding
from vllm_probe.formats.names import ATTENTION, ATTENTION_KERNEL, MLP, MOE
from vllm_probe.wording import percent

# The regions whose self times make up each part. The step is all of them.
PARTS = {"step": (), "attention": (ATTENTION, ATTENTION_KERNEL), "mlp": (MLP, MOE)}
_PART_NAMES = {"step": "whole step", "attention": "attention", "mlp": "feed-forward"}
# Good kernels reach little more than this share of a data sheet's peak.
_NEAR_SHARE = 0.7


class Total(msgspec.Struct):
    """A part's sums over some steps."""

    phase: str
    part: str
    flops: float
    moved_bytes: float
    ms: float


class Rates(msgspec.Struct):
    phase: str
    part: str
    gb_per_sec: float
    tflops: float
    bandwidth_share: float | None
    compute_share: float | None


class Estimate(msgspec.Struct):
    gpu_name: str | None
    peak_gb_per_sec: float | None
    peak_tflops: float | None
    parts: list[Rates]
    estimated: bool = True


class NearLimit(msgspec.Struct):
    near_limit: Estimate | None


def section(recording: Recording, phases: list[str]) -> Section[NearLimit]:
    totals = []
    for part, regions in PARTS.items():
        self_ms = " + ".join(f"coalesce(regions['{name}'].self_ms, 0)" for name in regions)
        # In piecewise graphs the kernel is timed without the projections round it.
        blocks = [name for name in regions if name != ATTENTION_KERNEL]
        is_timed = " OR ".join(f"regions['{name}'] IS NOT NULL" for name in blocks)
        query = f"""
            SELECT phase, '{part}' AS part, sum({part}_flops::DOUBLE) AS flops,
                sum({part}_bytes::DOUBLE) AS moved_bytes,
                sum({self_ms or f"forward_ms - {idle_while_preparing()}"}) AS ms
            FROM warm WHERE detail AND is_serving(phase) AND forward_ms IS NOT NULL
                AND {part}_flops >= 0 AND {part}_bytes >= 0 AND ({is_timed or "true"})
            GROUP BY phase"""
        totals += recording.database.read(Total, query)
    totals.sort(key=lambda total: [*phases, total.phase].index(total.phase))
    names = {launch.gpu_name for launch in recording.launches}
    return from_totals(totals, names.pop() if len(names) == 1 else None, recording.flags)


def from_totals(
    totals: Iterable[Total], gpu_name: str | None, flags: Mapping[str, object]
) -> Section[NearLimit]:
    """`totals` begin with those of the main phase."""
    card = cards.card_named(gpu_name)
    peak_gb, peak_tflops = (card.gb_per_sec, card.tflops(flags)) if card else (None, None)
    parts = []
    for total in totals:
        if total.moved_bytes > 0 and total.ms >= 1e-6:
            gb_per_sec, tflops = total.moved_bytes / total.ms / 1e6, total.flops / total.ms / 1e9
            shares = peak_gb and gb_per_sec / peak_gb, peak_tflops and tflops / peak_tflops
            parts.append(Rates(total.phase, total.part, gb_per_sec, tflops, *shares))
    if not parts:
        return Section(NearLimit(None))
    line = "The bytes and FLOPs are vLLM's estimates for one rank, and the times are measured."
    if peak_gb:
        line += f" {gpu_name} peaks at {peak_gb:,.0f} GB/s"
        unknown = ". Its peak compute in this model's precision is not known."
        line += f" and {peak_tflops:,.0f} TFLOP/s." if peak_tflops else unknown
    elif gpu_name:
        line += f" The peaks of {gpu_name} are not known."
    found = [_finding(parts[0])] if card and parts[0].part == "step" else []
    data = NearLimit(Estimate(gpu_name, peak_gb, peak_tflops, parts))
    return Section(data, found, _table(parts, bool(card)), [line])


def _finding(step: Rates) -> Finding:
    share = max(step.compute_share or 0, step.bandwidth_share or 0)
    by_compute = share != step.bandwidth_share
    text = (
        f"By vLLM's estimate, a {step.phase} step reaches {share:.0%} of the card's peak "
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
    elif step.compute_share is not None:
        text += " So the card is not the limit, and tuning can help."
    return Finding("near_limit", text, problem=False)


def _rate(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 1 else 3 if value >= 0.01 else 4}f}"


def _table(parts: list[Rates], has_peaks: bool) -> Table:
    return Table(
        "How near the limit (estimate)" if has_peaks else "Rates (estimate)",
        ("phase", "part", "GB/s", "TFLOP/s", *("of bandwidth", "of compute") * has_peaks),
        [
            (each.phase, _PART_NAMES[each.part], _rate(each.gb_per_sec), _rate(each.tflops))
            + (percent(each.bandwidth_share), percent(each.compute_share)) * has_peaks
            for each in parts
        ],
    )
