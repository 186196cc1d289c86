"""A comparison in the terminal."""

from vllm_probe.analysis.compare import Comparison
from vllm_probe.analysis.compare.changes import Measured
from vllm_probe.analysis.compare.intervals import Intervals
from vllm_probe.analysis.compare.prediction import Checked
from vllm_probe.analysis.compare.sides import Side
from vllm_probe.analysis.read.differences import Difference
from vllm_probe.analysis.render import terminal
from vllm_probe.analysis.render.plan import show_figures
from vllm_probe.analysis.summary.region_names import region_name
from vllm_probe.analysis.summary.scheduler import FALL_IN_HITS
from vllm_probe.analysis.summary.scope import describe
from vllm_probe.analysis.summary.startup import NAMES, StartupTimes
from vllm_probe.analysis.summary.targets import Met
from vllm_probe.formats.record import is_per_layer
from vllm_probe.wording import milliseconds, setting_value

_MOST_LISTED = 3
_PARTS = {
    "same_shape": "speed on batches of the same size",
    "batch_mix": "batch mix",
    "same_shape_or_mix": "speed or batch mix",
    "gaps": "gaps between steps",
    "stalls": "stalls",
}


def show(result: Comparison) -> None:
    _show_failures_and_losses(result)
    before, after = result.base.prefix_hit_share, result.new.prefix_hit_share
    fell = before is not None and after is not None and before - after >= FALL_IN_HITS
    if fell:
        _show_hits("fell", before, after, "bold red")
    _show_targets(result.base.slo, result.new.slo)
    _show_latency(result.base, result.new)
    if not fell:
        _show_hits("went", before, after)
    if result.prediction:
        _show_prediction(result.prediction)
    if not result.new.scope.rollups:
        _show_interval(result.interval)
        terminal.say()
    if result.busy_host:
        terminal.paragraph(
            "Everything slowed because the new run's host was busy: its worker waited for a CPU "
            f"for {result.new.cpu_wait_share:.0%} of the time. So no layer is blamed.",
            "bold red",
        )
    if result.slowed_alike:
        terminal.paragraph(
            "Several regions slowed by about as much. Look for a common cause, such as a slower "
            "host or a lower GPU clock, before any one of them.",
            "bold",
        )
    for row in result.regressions:
        what = "the whole forward" if row.region == "forward" else region_name(row.region)
        terminal.paragraph(
            f"Regression: {what} in {row.phase}, {row.change_percent:.1f}% slower at the "
            f"{row.statistic} ({milliseconds(row.base_ms)} to "
            f"{milliseconds(row.new_ms)} ms; 99% interval {_confidence(row)}).",
            "bold red",
        )
    if result.comparable:
        if not (result.regressions or result.busy_host):
            terminal.paragraph(_no_regression(result), "bold")
        terminal.line(
            f"{result.matched_share:.0%} of the new steps could be compared with the base's."
        )
        terminal.table(
            "Time of batches of the same size",
            ("phase", "forwards", "region", "of", "base ms", "new ms", "change", "99% interval"),
            [
                (
                    row.phase,
                    "detail" if row.detail else "plain",
                    row.region,
                    row.statistic,
                    milliseconds(row.base_ms),
                    milliseconds(row.new_ms),
                    f"{row.change_percent:+.1f}%",
                    _confidence(row),
                )
                for row in result.changes
                if row in result.regressions
                or (row.region, row.statistic) == ("forward", "p99")
                or (row.statistic == "mean" and not is_per_layer(row.region))
            ],
        )
    show_startups(result.base.startup, result.new.startup)
    _show_differences(result.differences)
    terminal.say()
    for name, side in (("Base", result.base), ("New", result.new)):
        for text in [*describe(side.scope).lines, *side.scope.notes]:
            terminal.line(f"{name}: {text}")
    for note in result.notes:
        terminal.line(note)


def _no_regression(result: Comparison) -> str:
    threshold = result.threshold_percent
    text = f"No regression above {threshold:g}% on batches of the same size"
    means = (row for row in result.changes if (row.region, row.statistic) == ("forward", "mean"))
    if any(row.change_percent > threshold for row in means):
        return f"{text} is certain, but one is possible: see the intervals."
    return f"{text}."


def _show_failures_and_losses(result: Comparison) -> None:
    sides = {"New": result.new, "Base": result.base}.items()
    lines = [
        (f"{name} run: {failure.text}", "bold red")
        for name, side in sides
        for failure in side.failures[:_MOST_LISTED]
    ]
    for name, side in sides:
        lost = [str(each["text"]) for each in side.scope.lost[:_MOST_LISTED]]
        lines += [(f"{name} run: {text}", "bold") for text in lost + side.not_recorded]
    for text, style in lines:
        terminal.paragraph(text, style)
    if lines:
        terminal.say()


def _show_hits(
    verb: str, before: float | None, after: float | None, style: str | None = None
) -> None:
    if before is None or after is None:
        return
    text = f"The prefix cache's hits {verb} from {before:.0%} of the prompt tokens to {after:.0%}."
    terminal.paragraph(text, style)
    terminal.say()


def _show_targets(base: Met | None, new: Met | None) -> None:
    if base and new:
        terminal.paragraph(f"Base: {base.text}")
        terminal.paragraph(f"New: {new.text}", "bold red" if new.are_missed else None)
        terminal.say()


def show_startups(base: StartupTimes | None, new: StartupTimes | None) -> None:
    """Two periods of one launch have the same."""
    if base and new and base != new:
        sides = [each.phases_s | {"whole": each.total_s} for each in (base, new)]
        rows = [
            (name, *(f"{side.get(phase, 0):,.1f}" for side in sides))
            for phase, name in (NAMES | {"whole": "in all"}).items()
            if max(side.get(phase, 0) for side in sides) >= 0.05
        ]
        terminal.table("Start-up", ("phase", "base s", "new s"), rows)


def _show_latency(base: Side, new: Side) -> None:
    lines, earlier = [], dict(base.latency.named())
    for name, after in new.latency.named():
        if before := earlier.get(name):
            estimate = " (estimate)" * (before.estimated or after.estimated)
            lines += [
                f"  {name}, {q}  {_change(*(getattr(each, f'{q}_ms') for each in (before, after)))}"
                + estimate
                for q in ("p50", "p99", "max")
            ]
    if lines:
        terminal.line("Latency as users felt it", "bold")
        for text in [*lines, ""]:
            terminal.line(text)
    for name, side in (("base", base), ("new", new)):
        if found := [finding for finding in side.findings if finding.kind != "slo"]:
            terminal.line(f"What held tokens up in the {name} run", "bold")
            for finding in found:
                terminal.paragraph(finding.text, prefix="- ")
                if side is new and finding.advice:
                    terminal.paragraph(finding.advice, prefix="  ")
            terminal.say()


def _show_prediction(checked: Checked) -> None:
    outside = ", ".join(checked.outside)
    terminal.paragraph(
        f"Outside what was predicted for the new flags: {outside}."
        if outside
        else "Every time is within what was predicted for the new flags.",
        "bold",
    )
    for note in checked.notes:
        terminal.paragraph(note)
    show_figures({"base": checked.base, "happened": checked.happened}, checked.predicted)
    terminal.say()


def _change(before: float, after: float) -> str:
    change = f" ({after / before - 1:+.1%})" if before else ""
    return f"{milliseconds(before)} -> {milliseconds(after)} ms{change}"


def _confidence(row: Measured) -> str:
    return f"{row.low_percent:+.1f}% to {row.high_percent:+.1f}%"


def _show_interval(interval: Intervals | None) -> None:
    if interval is None:
        terminal.line(
            "The interval between decoding steps is unknown: an input shows no such step."
        )
        return
    terminal.line("Interval between decoding steps", "bold")
    for name in ("p50", "p99", "mean"):
        before, after = (getattr(side, f"{name}_ms") for side in (interval.base, interval.new))
        terminal.line(f"  {name:<4}  {_change(before, after)}")
    terminal.line(f"The mean's change of {interval.change_ms:+.2f} ms is made of", "bold")
    for key, ms in interval.split_ms.items():
        if ms is not None:
            terminal.line(f"  {ms:+8.2f} ms  {_PARTS[key]}")
    before, after = (side.sample_gap_ms or 0 for side in (interval.base, interval.new))
    if round(after - before, 2):
        terminal.line(
            "Gaps and stalls include the wait between the model and sampling: "
            f"{milliseconds(before)} -> {milliseconds(after)} ms."
        )


def _show_differences(differences: list[Difference] | None) -> None:
    if differences:
        terminal.table(
            "What differs",
            ("kind", "name", "base", "new"),
            [(r.kind, r.name, setting_value(r.base), setting_value(r.new)) for r in differences],
        )
        return
    terminal.say()
    if differences is None:
        terminal.line("Versions and flags were not compared: that needs two launch folders.")
    else:
        terminal.line("Versions, flags and probe settings are the same.")
