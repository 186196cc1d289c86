"""After a restart with other flags: what a replay of the base predicts, beside what happened."""

from contextlib import suppress

from msgspec import Struct

from vllm_probe.analysis.read.history import Part, model_and_layout
from vllm_probe.analysis.simulate.planner import Planner, Scenario
from vllm_probe.analysis.simulate.recorded import FOR_PLANS, load_recorded, server_of
from vllm_probe.analysis.simulate.server import (
    CACHE_FLAGS,
    MODELLED_FLAGS,
    CannotReplayError,
    Changes,
    Server,
)
from vllm_probe.analysis.simulate.targets import slo_of
from vllm_probe.causes.prediction import TIME_NAMES, Figures, Prediction
from vllm_probe.wording import rate

# Two launches of one command differ by so much in their blocks, and two runs of a load in its rate.
_SAME_BLOCKS, _SAME_RATE = 0.02, 0.15
_BOUNDS = FOR_PLANS._replace(least_requests=4)


class Checked(Struct):
    base: Figures
    predicted: Prediction
    happened: Figures
    # The names of the times that lay outside their ranges.
    outside: list[str]
    notes: list[str]


def check_prediction(base: Part, new: Part) -> Checked | None:
    """None unless the launches differ in a flag that a replay models, and both can be replayed."""
    with suppress(CannotReplayError):
        before, after = server_of(base.inputs), server_of(new.inputs)
        is_alike = model_and_layout(before.launch) == model_and_layout(after.launch)
        if is_alike and (changes := _changes(before, after)):
            return _check(base, new, changes)
    return None


def _changes(before: Server, after: Server) -> Changes:
    old, new = before.flags, after.flags
    changes = {
        name: value
        for name in MODELLED_FLAGS
        if name not in CACHE_FLAGS and (value := getattr(new, name)) != getattr(old, name)
    }
    tokens = after.engine.kv_blocks * after.engine.kv_block_tokens
    blocks = tokens // before.engine.kv_block_tokens
    if abs(blocks / before.engine.kv_blocks - 1) > _SAME_BLOCKS:
        changes["num_gpu_blocks_override"] = blocks
    return {name: value or 0 for name, value in changes.items()}


def _check(base: Part, new: Part, changes: Changes) -> Checked:
    slo = slo_of(new.inputs, None)
    earlier, later = (load_recorded(part.inputs, part.period, _BOUNDS)[0] for part in (base, new))
    planner = Planner(earlier, slo)
    planner.check()
    predicted, happened = planner.predict(Scenario(changes)), later.outcome.figures(slo)
    values = zip(predicted.low.values, happened.values, predicted.high.values, strict=True)
    outside = [name for name, (a, b, c) in zip(TIME_NAMES, values, strict=False) if not a <= b <= c]
    notes, rates = [], (earlier.traffic.per_s, later.traffic.per_s)
    if not earlier.traffic.clients and abs(rates[1] / rates[0] - 1) > _SAME_RATE:
        notes.append(
            "The prediction is for the base's traffic, which had {} requests a second. The new run "
            "had {}.".format(*map(rate, rates))
        )
    return Checked(planner.figures, predicted, happened, outside, notes)
