"""A plan in the terminal: the answer, the flags, the figures, and what limits them."""

from vllm_probe.analysis.plan import Capacity, Plan
from vllm_probe.analysis.render import terminal
from vllm_probe.analysis.simulate.planner import Scenario
from vllm_probe.causes.prediction import TIME_NAMES, Figures, Prediction
from vllm_probe.formats.slo import MET_SHARE
from vllm_probe.redact.redactor import REDACTED
from vllm_probe.wording import counted, milliseconds, percent_below, rate


def show(plan: Plan) -> None:
    if plan.declined:
        terminal.paragraph(plan.declined, "bold")
    elif plan.capacity:
        _show_capacity(plan, plan.capacity)
        terminal.say()
        _show_best_flags(plan)
    elif plan.scenario:
        terminal.paragraph(f"{_describe(plan.scenario, plan)}, {_effect(plan)}.", "bold")
        _show_capacity_then(plan)
        _show_command(plan)
    if plan.recorded and plan.replayed:
        show_figures({"recorded": plan.recorded, "replayed": plan.replayed}, plan.predicted)
        terminal.say()
        terminal.paragraph(_describe_error(plan.recorded, plan.replayed))
    for finding in plan.findings[:1]:
        terminal.paragraph(f"What would still cost most: {finding.headline}")
    for note in plan.notes:
        terminal.paragraph(note)


def _show_capacity(plan: Plan, capacity: Capacity) -> None:
    gets = f"This replica gets {rate(capacity.arrivals_per_s)} requests a second"
    if not capacity.replicas:
        terminal.paragraph(f"{gets}, and with these flags misses the targets at any load.", "bold")
    else:
        room = f"It has {capacity.headroom:.0%} of headroom, so 1 replica is enough."
        if capacity.replicas > 1:
            room = f"With these flags, this load needs {capacity.replicas:,} replicas."
        terminal.paragraph(f"{gets}, and can sustain {_sustains(plan, capacity)}. {room}", "bold")
    terminal.paragraph(
        f"That is for {MET_SHARE:.0%} of the requests to meet {plan.slo}."
        if plan.slo
        else "That is near the most that it can finish, where waits are long. Give --slo for the "
        "rate within your latency targets."
    )


def _show_best_flags(plan: Plan) -> None:
    if plan.overloaded:
        terminal.paragraph(str(plan.overloaded.headline), "bold")
        terminal.paragraph(plan.overloaded.text)
    elif plan.meets_targets:
        terminal.paragraph("It meets its targets, so it needs no restart.", "bold")
    elif not plan.changes:
        terminal.paragraph("Keep its flags: no others were clearly better in replays.", "bold")
    else:
        terminal.paragraph(f"The best flags: {' with '.join(map(str, plan.changes))}.", "bold")
        terminal.paragraph(f"In a replay, {_effect(plan)}.")
        prices = dict.fromkeys(change.price for change in plan.changes)
        _show_capacity_then(plan)
        terminal.paragraph(f"The price: {'; '.join(prices)}.")
        _show_command(plan)


def _show_capacity_then(plan: Plan) -> None:
    if not (capacity := plan.predicted_capacity):
        return
    terminal.paragraph(
        f"A replica can then sustain a rate of {_sustains(plan, capacity)}. If this load lasts, "
        f"it needs {counted(capacity.replicas, 'replica')}."
        if capacity.replicas
        else "A replica then misses the targets at any load."
    )


def _sustains(plan: Plan, capacity: Capacity) -> str:
    ends = f"{rate(capacity.low_per_s)} to {rate(capacity.high_per_s)}"
    return f"{rate(capacity.sustainable_per_s)} ({ends}){' within the targets' * bool(plan.slo)}"


def _show_command(plan: Plan) -> None:
    if plan.command:
        terminal.say()
        terminal.line(f"  {plan.command}")
        if REDACTED in plan.command:
            terminal.line(f"  (Put your own value back where it says {REDACTED}.)")


def _describe(scenario: Scenario, plan: Plan) -> str:
    parts = [str(change) for change in plan.changes]
    parts += [f"{scenario.rate:g} times the rate"] * (scenario.rate != 1)
    parts += [counted(scenario.replicas, "replica")] * (scenario.replicas != 1)
    return f"With {' and '.join(parts) or 'no change'}"


def _effect(plan: Plan) -> str:
    assert plan.predicted
    assert plan.recorded
    assert plan.replayed
    return plan.predicted.describe(plan.recorded, plan.replayed)


def _describe_error(recorded: Figures, replayed: Figures) -> str:
    pairs = zip(TIME_NAMES[:4], recorded.values, replayed.values, strict=False)
    error, name = max(((abs(b / a - 1), name) for name, a, b in pairs if a), default=(0, ""))
    return f"With the recorded flags, the replay is off by at most {error:.0%} ({name})."


def show_figures(columns: dict[str, Figures], predicted: Prediction | None) -> None:
    """A column for each of some figures, and then the prediction and its range."""
    cells = {name: _cells(figures) for name, figures in columns.items()}
    if predicted:
        ends = zip(_cells(predicted.low), _cells(predicted.high), strict=True)
        cells |= {"predicted": _cells(predicted), "range": [f"{a} to {b}" for a, b in ends]}
    names = [*(f"{name}, ms" for name in TIME_NAMES), "output tokens/s", "within the targets"]
    terminal.table("", ("", *cells), zip(names, *cells.values(), strict=False))


def _cells(figures: Figures) -> list[str | None]:
    *times_ms, per_s = figures.values
    share = [] if figures.met_share is None else [percent_below(figures.met_share)]
    return [*map(milliseconds, times_ms), f"{per_s:,.1f}", *share]
