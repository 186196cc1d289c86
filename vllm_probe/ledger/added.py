"""The time that features add to a step, and the prefill that a prefix cache could have saved."""

import math
from collections.abc import Iterator, Mapping

from vllm_probe.formats import names
from vllm_probe.formats.options import GRAMMAR, PROMPT_LOGPROBS
from vllm_probe.formats.record import Metadata, Region
from vllm_probe.formats.scheduler import SchedulerStep
from vllm_probe.ledger import parts
from vllm_probe.ledger.cost import CostModel, RunningCosts, Work
from vllm_probe.ledger.step import Step

# What a worker tells the ledger of a step: these keys of its record's metadata, and the time of
# these regions in µs.
KEYS = ("sampling_us", "masks_us", "peer_tokens", "peer_wait_us")
REGIONS = (*names.FEATURE_REGIONS, names.DRAFT)
FIGURES = KEYS + REGIONS
# A step's number, one of FIGURES, and its value.
Figure = tuple[int, str, float]

_MEASURED = {
    "masks_us": parts.GRAMMAR_MASKS,
    names.ENCODER: parts.ENCODING,
    names.LORA_READ: parts.LORA_READ,
    names.LORA_COPY: parts.LORA_COPY,
    names.KV_TRANSFER: parts.KV_IN_STEP,
}
# Drafting is judged over about so long, as one step gains what the next loses.
_DRAFTING_US = 2_000_000
_BATCH_SIZES = ((4, "1-4"), (16, "5-16"), (64, "17-64"))
_LARGEST_BATCHES = "65+"
BATCH_SIZES = (*(name for _, name in _BATCH_SIZES), _LARGEST_BATCHES)


def has_figures(facts: Metadata, regions: Mapping[str, Region]) -> bool:
    """A quick test, which is False for a plain forward."""
    own = facts.sampling_us or facts.masks_us or facts.peer_tokens or facts.peer_wait_us
    return bool(own) or len(regions) > len(names.ALWAYS_TIMED)


def figures_of(facts: Metadata, regions: Mapping[str, Region]) -> Iterator[Figure]:
    if facts.engine_step is not None:
        for key in KEYS:
            if value := getattr(facts, key):
                yield facts.engine_step, key, value
        for name in regions.keys() & REGIONS:
            yield facts.engine_step, name, 1000 * regions[name].total_ms


def batch_size_of(streams: int) -> str:
    return next((name for most, name in _BATCH_SIZES if streams <= most), _LARGEST_BATCHES)


def move_share(source: dict[str, float], share: float, to: dict[str, float]) -> None:
    for part, us in source.items():
        source[part], to[part] = us * (1 - share), to.get(part, 0) + us * share


class Features:
    """It must be given one engine's steps in order."""

    def __init__(self) -> None:
        self._drafter = RunningCosts()
        # By batch size: what recent steps' tokens would have taken without drafts, what they did
        # take, and when the last one ended.
        self._drafting: dict[str, tuple[float, float, int]] = {}
        # By part, the tokens of missed prefixes that have not been computed yet.
        self._missed: dict[str, float] = {}

    def take_figure(self, step: Step, name: str, value: float) -> None:
        row, by_part = step.row, dict[str, float]()
        if name == "peer_tokens":
            step.peer_tokens = value
        elif name == "peer_wait_us":
            step.peer_wait_us = value
        elif name == names.DRAFT:
            if not row.prefill_tokens:
                self._drafter.learn(Work(row.requests), value)
        elif name != "sampling_us":
            by_part = {_MEASURED[name]: value}
        elif row.options & PROMPT_LOGPROBS:
            by_part = {parts.PROMPT_LOGPROBS: value}
        else:
            # Each draft is sampled too. Whether that was time lost is decided later.
            drafts_us = value * row.drafts / max(1, row.requests + row.drafts)
            options_us = (value - drafts_us) * bool(row.options & ~GRAMMAR)
            by_part = {parts.DRAFTS: drafts_us, parts.SAMPLING: options_us}
        if by_part := {part: us for part, us in by_part.items() if us}:
            step.added = (step.added or {}) | by_part

    def missed_shares(self, row: SchedulerStep) -> dict[str, float] | None:
        """By part, the share of a step's prefill that computes a known prefix again.

        A prompt's later chunks come in later steps, so what this step has no room for is kept.
        """
        missed = self._missed
        for key, part in parts.MISSED_PREFIXES.items():
            if row.counts and row.counts.get(key):
                missed[part] = missed.get(part, 0) + row.counts[key]
        if not (tokens := sum(missed.values())):
            return None
        self._missed, taken = {}, dict[str, float]()
        if 0 < row.prefill_tokens < tokens:
            self._missed = missed
        move_share(missed, min(1, row.prefill_tokens / tokens), taken)
        return {part: own / max(1, row.prefill_tokens) for part, own in taken.items()}

    def lost_to_drafts_us(self, step: Step, model: CostModel) -> float:
        """Set `step.plain_us`, and give the part of its decoding that drafts did not pay back."""
        row = step.row
        alone_us = model.decoding_alone(Work(row.streams, row.decode_context or 0))
        if not (alone_us and row.streams) or step.held_tokens:
            return 0
        drafter_us = self._drafter.model.decoding_alone(Work(row.requests)) or 0
        # The cost model's steps may have waited for a CPU, and this one's wait has been taken out.
        on_cpu = step.decode_us / max(1, step.decode_us + step.cpu_wait_us)
        step.plain_us = max(1, on_cpu * (alone_us - drafter_us))
        size = batch_size_of(row.streams)
        worth_us, spent_us, end_us = self._drafting.get(size, (0, 0, step.end_us))
        # What comes after a pause is other traffic.
        kept = math.exp(min(0, end_us - step.end_us) / _DRAFTING_US)
        kept *= step.start_us - end_us < _DRAFTING_US / 4
        worth_us = kept * worth_us + step.plain_us * (1 + row.accepted_drafts / row.streams)
        spent_us = kept * spent_us + step.decode_us
        self._drafting[size] = worth_us, spent_us, step.end_us
        return step.decode_us * max(0, 1 - worth_us / max(1, spent_us))
