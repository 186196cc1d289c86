"""The cause of a dot: its words, which are the findings' own, and its look."""

from collections.abc import Container, Iterable
from itertools import product
from typing import NamedTuple

from vllm_probe.analysis.render.html.dots import Dot
from vllm_probe.analysis.summary import Summary
from vllm_probe.analysis.summary.slow_steps import SlowStep, describe_collection
from vllm_probe.causes import CAUSES
from vllm_probe.wording import STEP_CAUSES

_OWN_NAMES = {
    "decode": "usual",
    "prefill": "a prefill",
    "queued": "the queue",
    "preempted": "a preemption",
    "api_server": "a wait in the API server",
    "gc": "garbage collection",
    "unknown": "not known",
}
_NAMES = {kind: cause.name for kind, cause in CAUSES.items()} | STEP_CAUSES | _OWN_NAMES
# The commonest look the same on every page. The others take the next free look.
_COLOURS = {"decode": "blue", "prefill": "orange", "queued": "purple", "preempted": "pink"}
_SPARE = list(
    product(("circle", "diamond", "square", "triangle-up"), ("red", "teal", "lime", "ink", "grey"))
)
# The ledger's causes that say only that a step was slow, or that its forward was.
_VAGUE = (None, "decode", "slow_forward", "unexplained", "compile")


class Look(NamedTuple):
    name: str
    colour: str
    symbol: str = "circle"


def cause_looks(causes: Container[str]) -> dict[str, Look]:
    """No two of these causes look alike."""
    looks = {cause: Look(_NAMES[cause], colour) for cause, colour in _COLOURS.items()}
    others = [cause for cause in _NAMES if cause in causes and cause not in looks]
    for number, cause in enumerate(others):
        symbol, colour = _SPARE[number % len(_SPARE)]
        looks[cause] = Look(_NAMES[cause], colour, symbol)
    return looks


def found_in_forwards(
    summary: Summary, cause: str | None, key: tuple[str, int, int | None]
) -> SlowStep | None:
    """What says more than the ledger's `cause` about the step of this run, DP rank and number."""
    for step in summary.slow_steps.data.slowest if cause in _VAGUE else ():
        if (step.run, step.dp_rank, step.step) == key and step.cause not in ("unknown", "prefill"):
            return step
    return None


def explain(dots: Iterable[Dot], summary: Summary) -> None:
    """The summary explains only the worst steps. A collection shows in any."""
    for dot in dots:
        is_forward = dot.tp_rank is not None
        cause, is_collection = dot.cause if is_forward else dot.series, False
        if step := found_in_forwards(summary, cause, (dot.run, dot.dp_rank, dot.forward_step)):
            dot.explanation, is_collection = step.explanation, step.cause == "gc"
        elif cause in _VAGUE and dot.gc_ms and 2 * dot.gc_ms >= dot.ms:
            dot.explanation, is_collection = describe_collection(dot.gc_ms, dot.gc_rank or 0), True
        if is_collection and not is_forward:
            dot.series = "gc"


def describe_cause(dot: Dot, cause: str | None) -> str | None:
    """None for a usual one."""
    return dot.explanation or (_NAMES[cause] if cause and cause != "decode" else None)
