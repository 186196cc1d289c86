"""Gives each kernel of a step its region, from its kind and its place among the others.

A multiply's name does not say whose it is. But between two attention kernels a decoder runs the
output projection, a norm, the feed-forward block, a norm, and the next layer's projections.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby, pairwise

from vllm_probe.analysis.traces.rules import Kind
from vllm_probe.formats.names import (
    ALL_REDUCE,
    ATTENTION,
    ATTENTION_KERNEL,
    EMBED,
    EXECUTE,
    LINEAR_ATTENTION,
    MLP,
    MOE,
    NORMS,
    SAMPLE,
)

UNCLASSIFIED = "unclassified"
OTHER_TRANSFERS = "comm.other"
_LOGITS, _DRAFT = "model.logits", "spec.draft"

# The kernels by which a layer is found, and the block that each is in.
_ANCHORS = {Kind.ATTENTION: ATTENTION, Kind.LINEAR_ATTENTION: LINEAR_ATTENTION}
_HEAVY = (Kind.MULTIPLY, Kind.EXPERTS)
# A block never has one of these between its first multiply and its last, except MLA's norms.
_SEPARATORS = (Kind.NORM, Kind.ALL_REDUCE, Kind.ANY_COLLECTIVE)
_BY_NAME = {
    Kind.ATTENTION: ATTENTION_KERNEL,
    Kind.EXPERTS: MOE,
    Kind.ALL_REDUCE: ALL_REDUCE,
    Kind.ANY_COLLECTIVE: OTHER_TRANSFERS,
    Kind.OTHER_COLLECTIVE: OTHER_TRANSFERS,
    Kind.UNKNOWN: UNCLASSIFIED,
}
# For where the place says nothing.
_BY_NAME_ALONE = {Kind.NORM: NORMS, Kind.AROUND_ATTENTION: ATTENTION}
_NEUTRAL = (Kind.HELPER, Kind.UNKNOWN, Kind.COPY_ON_DEVICE)
# An unknown kernel is in a block if the kernels on both sides of it are of one of these sets.
_SAME_BLOCK = ({Kind.EXPERTS}, {*_ANCHORS, Kind.AROUND_ATTENTION})

Kinds = Sequence[Kind]


def has_layers(kinds: Kinds) -> bool:
    return any(kind in _ANCHORS for kind in kinds)


def forward_ends(kinds: Kinds) -> list[int]:
    """Where each forward but the last ends: after its tokens have been chosen and copied out."""
    ends: list[int] = []
    end, in_model = None, False
    for index, kind in enumerate(kinds):
        if kind in _ANCHORS:
            ends += [end] if end else []
            end, in_model = None, True
        elif in_model and (kind is Kind.TOKEN_CHOICE or (end and kind is Kind.COPY_TO_HOST)):
            end = index + 1
    return ends


# Most steps run the same kernels as some step before them.
@lru_cache(maxsize=256)
def regions_of(kinds: tuple[Kind, ...]) -> list[str]:
    """Further forwards in the step are a drafter's."""
    end = next(iter(forward_ends(kinds)), len(kinds))
    placed = _place(kinds[:end])
    regions = [_BY_NAME.get(kind, region) for kind, region in zip(kinds, placed, strict=False)]
    for index, kind in enumerate(kinds[:end]):
        if kind is Kind.COPY_ON_DEVICE and Kind.ALL_REDUCE in kinds[max(index - 1, 0) : index + 2]:
            # Into and out of the all-reduce's own buffer.
            regions[index] = ALL_REDUCE
        elif kind is Kind.ANY_COLLECTIVE and kinds[index + 1 : index + 2] == (Kind.NORM,):
            regions[index] = ALL_REDUCE
        elif kind is Kind.COLLECTIVE_WAIT:
            begun = _positions(kinds, Kind.ALL_REDUCE, Kind.OTHER_COLLECTIVE, within=range(index))
            regions[index] = regions[begun[-1]] if begun else OTHER_TRANSFERS
        elif kind is Kind.UNKNOWN and _is_inside_a_block(kinds, index):
            regions[index] = placed[index]
    return regions + [UNCLASSIFIED if kind is Kind.UNKNOWN else _DRAFT for kind in kinds[end:]]


def _is_inside_a_block(kinds: Kinds, index: int) -> bool:
    sides = kinds[max(index - 8, 0) : index][::-1], kinds[index + 1 : index + 9]
    beside = {next((kind for kind in side if kind not in _NEUTRAL), None) for side in sides}
    return any(beside <= block for block in _SAME_BLOCK)


def _place(kinds: Kinds) -> list[str]:
    anchors = [index for index, kind in enumerate(kinds) if kind in _ANCHORS]
    if not anchors:
        return _by_name_alone(kinds)
    regions = _before_layers(kinds[: anchors[0]], _ANCHORS[kinds[anchors[0]]])
    for first, second in pairwise(anchors):
        block, next_block = _ANCHORS[kinds[first]], _ANCHORS[kinds[second]]
        regions += [block, *_between_layers(kinds[first + 1 : second], block, next_block)]
    block = _ANCHORS[kinds[anchors[-1]]]
    return [*regions, block, *_after_layers(kinds[anchors[-1] + 1 :], block)]


def _by_name_alone(kinds: Kinds) -> list[str]:
    return [_BY_NAME_ALONE.get(kind, UNCLASSIFIED) for kind in kinds]


def _positions(kinds: Kinds, *wanted: Kind, within: range | None = None) -> list[int]:
    indexes = range(len(kinds)) if within is None else within
    return [index for index in indexes if kinds[index] in wanted]


def _runs(kinds: Kinds, start: int = 0) -> list[range]:
    """The stretches between separators that hold a multiply or experts."""
    groups = groupby(range(start, len(kinds)), key=lambda index: kinds[index] in _SEPARATORS)
    stretches = [list(indexes) for _, indexes in groups]
    return [
        range(each[0], each[-1] + 1)
        for each in stretches
        if any(kinds[index] in _HEAVY for index in each)
    ]


def _is_feed_forward(kinds: Kinds, run: range) -> bool:
    """It has experts, or an activation between two multiplies."""
    multiplies = _positions(kinds, Kind.MULTIPLY, within=run) or [0]
    return Kind.EXPERTS in kinds[run.start : run.stop] or (
        Kind.ACTIVATION in kinds[multiplies[0] : multiplies[-1]]
    )


def _before_layers(kinds: Kinds, block: str) -> list[str]:
    """Preparing the batch, the embedding, the first norm, and the first layer's projections."""
    multiply = min(_positions(kinds, *_HEAVY, Kind.AROUND_ATTENTION), default=len(kinds))
    separators = _positions(kinds, *_SEPARATORS, within=range(multiply))
    norms = range(separators[0], separators[-1] + 1) if separators else range(multiply, multiply)
    embed = max(_positions(kinds, Kind.LOOKUP, within=range(norms.start)), default=norms.start)
    return [
        *[EXECUTE] * embed,
        *[EMBED] * (norms.start - embed),
        *[NORMS] * len(norms),
        *[block] * (len(kinds) - norms.stop),
    ]


def _between_layers(kinds: Kinds, block: str, next_block: str) -> list[str]:
    # One layer may run several attention kernels, and under MLA a multiply or two between them.
    ends_layer = {Kind.EXPERTS, Kind.ACTIVATION, *_SEPARATORS}.intersection(kinds)
    if not ends_layer and kinds.count(Kind.MULTIPLY) < 3:
        return [block] * len(kinds)
    return _from_one_block_to_the_next(kinds, block, next_block)


def _after_layers(kinds: Kinds, block: str) -> list[str]:
    """The output head takes the next layer's place, and sampling follows its last multiply."""
    choice = min(_positions(kinds, Kind.TOKEN_CHOICE), default=len(kinds))
    regions = _from_one_block_to_the_next(kinds[:choice], block, _LOGITS)
    multiplies = _positions(kinds, Kind.MULTIPLY, within=range(choice))
    sampling = max(multiplies, default=-1) + 1
    regions[sampling:] = [SAMPLE if each == _LOGITS else each for each in regions[sampling:]]
    return regions + [SAMPLE] * (len(kinds) - choice)


def _from_one_block_to_the_next(kinds: Kinds, block: str, next_block: str) -> list[str]:
    runs = _runs(kinds)
    if not runs:
        return _by_name_alone(kinds)
    heavy = _positions(kinds, *_HEAVY, within=runs[0])
    feeds_forward = [_is_feed_forward(kinds, run) for run in runs]
    # The output projection is one multiply, or under MLA two. More may mean that no norm shows.
    if len(runs) > 1 and not feeds_forward[0] and (len(heavy) <= 2 or any(feeds_forward)):
        block_end = runs[0].stop
    else:
        block_end = heavy[0] + (kinds[heavy[0]] is Kind.MULTIPLY)
    feed_forward = _feed_forward(kinds, block_end)
    following = _runs(kinds, feed_forward.stop)
    separators = _positions(kinds, *_SEPARATORS, within=range(feed_forward.stop, len(kinds)))
    next_start = following[0].start if following else max(separators, default=len(kinds) - 1) + 1
    name = MOE if Kind.EXPERTS in kinds[feed_forward.start : feed_forward.stop] else MLP
    return [
        *[block] * block_end,
        *[NORMS] * (feed_forward.start - block_end),
        *[name] * len(feed_forward),
        *[NORMS] * (next_start - feed_forward.stop),
        *[next_block] * (len(kinds) - next_start),
    ]


def _feed_forward(kinds: Kinds, start: int) -> range:
    """The feed-forward block that follows `start`. It is empty in a layer that has none."""
    runs = _runs(kinds, start)
    plain = [run for run in runs[:1] if len(_positions(kinds, Kind.MULTIPLY, within=run)) >= 2]
    own_runs = [run for run in runs if _is_feed_forward(kinds, run)] or plain
    if not own_runs:
        return range(start, start)
    last = own_runs[-1]
    end = last.stop
    if last is runs[-1]:
        # No norm shows before the next block, whose own multiply may then be the last one here.
        marker = max(_positions(kinds, Kind.EXPERTS, Kind.ACTIVATION, within=last), default=None)
        after = _positions(kinds, Kind.MULTIPLY, within=range(marker or last.start, last.stop))
        own = 2 if marker is None else int(kinds[marker] is Kind.ACTIVATION)
        end = after[-1] if len(after) > own else end
    return range(runs[0].start, end)
