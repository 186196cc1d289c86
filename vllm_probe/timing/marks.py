"""Regions inside compiled code, from the calls that are given a block's weights.

A `Survey` watches one forward at start-up, and finds the call that ends each block. `Marks` then
opens a block's region at its first call and closes it after that one. The time between two blocks
is the norms and the residual additions. Inductor fuses the embedding with the first norm, so all
that runs before the first block counts as the embedding, and all after the last as the final norm.
"""

import re
from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby
from threading import get_ident
from types import ModuleType
from typing import Any, NamedTuple

from vllm_probe.formats.names import ALL_REDUCE, EMBED, FINAL_NORM, NORMS
from vllm_probe.timing.blocks import Block, Part, parts_by_address
from vllm_probe.timing.generated import Call, GeneratedCode
from vllm_probe.timing.structure import Target
from vllm_probe.timing.tape import SINCE_MODEL_BEGAN, UNTIL_MODEL_ENDS, Edge, Timer, current

_EXPERTS_OPERATOR = re.compile(r"moe_forward")
_ALL_REDUCE_OPERATOR = re.compile(r"all_?reduce")
# With sequence parallelism, a reduce-scatter ends a block in place of the all-reduce.
_REDUCING_OPERATOR = re.compile(r"all_?reduce|reduce_scatter")
# This one calls the group's method, which is wrapped already.
_OPERATOR_WITH_TARGET = "vllm.all_reduce"
# torch's own collectives only begin a transfer. It has ended when the wait returns.
_ASYNC_OPERATORS, _WAIT_OPERATOR = "_c10d_functional.", "_c10d_functional.wait_tensor"
_NO_REGION: Timer = nullcontext()

Fault = Callable[[Exception], None]


@dataclass(frozen=True)
class Plan:
    """What a survey found. `blocks` are those that can be timed, in the order in which they run."""

    modules: set[ModuleType]
    blocks: list[Block]
    last_parts: set[Part]
    # The blocks that end with an all-reduce.
    reduced: set[Block]
    has_all_reduce: bool
    times_norms: bool
    # Why some regions cannot be timed, as a clause.
    obstacle: str | None
    fault: Fault

    def targets(self) -> list[Target]:
        """The regions that marks give. Only their names, layers and variants matter."""
        blocks = [block.target for block in self.blocks]
        norms = [_norms_after(block) for block in self.blocks if self.times_norms]
        return [*blocks, *norms, *[Target(None, "", ALL_REDUCE)] * self.has_all_reduce]


def _norms_after(block: Block) -> Target:
    return Target(None, "", NORMS, block.target.layer)


class _Watcher:
    """Finds the part of a block that each generated call runs."""

    def __init__(self, blocks: list[Block], fault: Fault, modules: Iterable[ModuleType]) -> None:
        import torch

        self.code = GeneratedCode(self._wrap, modules)
        self._tensor = torch.Tensor
        self._blocks = blocks
        self._fault = fault
        self._experts = {b.target.layer: b.experts_operator for b in blocks if b.experts_operator}
        self._by_address: dict[int, Part] = {}
        # Microbatches run the model on other threads, whose calls would interleave.
        self._thread: int | None = None
        self._broken = False
        self._part: Part | None = None

    def install(self) -> None:
        try:
            if not self._broken:
                self._by_address = parts_by_address(self._blocks)
                self._thread, self._part = get_ident(), None
                self.code.install()
        except Exception as error:
            self.fail(error)

    def remove(self) -> None:
        self._thread = None
        self.code.remove()

    def fail(self, error: Exception) -> None:
        self._broken, self._thread = True, None
        self._fault(error)

    def _wrap(self, name: str, call: Call) -> Call:
        runs_experts = bool(_EXPERTS_OPERATOR.search(name))
        reduces = bool(_REDUCING_OPERATOR.search(name))

        def watched(*args: Any, **kwargs: Any) -> Any:
            if get_ident() != self._thread:
                return call(*args, **kwargs)
            part = self._next_experts() if runs_experts else self._part_given(args, kwargs)
            if part is not None:
                self._part = part
                return self._run_part(part, call, args, kwargs)
            return self._run_reduce(name, call, args, kwargs) if reduces else call(*args, **kwargs)

        return watched

    def _part_given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Part | None:
        tensor, by_address = self._tensor, self._by_address
        try:
            for arg in (*args, *kwargs.values()) if kwargs else args:
                if isinstance(arg, tensor) and (part := by_address.get(arg.data_ptr())):
                    return part
        except Exception as error:
            self.fail(error)
        return None

    def _next_experts(self) -> Part | None:
        """Those of the present layer, or else of the next. A drafter's come after the last."""
        layer = self._part.block.target.layer if self._part else None
        if layer is None:
            return None
        own = self._experts.get(layer)
        return own if own and own is not self._part else self._experts.get(layer + 1)

    def _run_part(self, part: Part, call: Call, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def _run_reduce(self, name: str, call: Call, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


class Survey(_Watcher):
    """Notes the order of one forward's calls. Give `code.add` each module that Inductor loads."""

    def __init__(self, blocks: list[Block], fault: Fault) -> None:
        super().__init__(blocks, fault, ())
        self.parts: list[Part] = []
        self._reduced_after: set[Part | None] = set()
        self._has_all_reduce = False

    def plan(self, layers_hold_more: bool) -> Plan:
        """`layers_hold_more` says that some projections are in no block, and so between two."""
        order = [block for block, _ in groupby(part.block for part in self.parts)]
        seen = set(self.parts)
        unseen = {block.target.name for block in self._blocks if not block.was_seen(seen)}
        tangled = {block.target.name for block in order if order.count(block) > 1}
        blocks = [block for block in order if block.target.name not in unseen | tangled]
        last_parts = {part.block: part for part in self.parts if part.block in blocks}
        if self._broken:
            obstacle = "this torch's compiled code is not laid out as the probe expects"
        elif not seen:
            obstacle = (
                "no Python code from Inductor was seen to use the model's weights, as with "
                "Inductor's C++ wrapper, another backend, or offloaded weights"
            )
        elif unseen:
            obstacle = f"not every projection of {' and '.join(sorted(unseen))} was seen to run"
        elif tangled:
            obstacle = f"the kernels of {' and '.join(sorted(tangled))} run among other blocks'"
        else:
            obstacle = "its layers have projections outside their blocks, such as LoRA's"
        complete = not (self._broken or unseen or tangled or layers_hold_more)
        return Plan(
            self.code.modules,
            [] if self._broken else blocks,
            set(last_parts.values()),
            {block for block, part in last_parts.items() if part in self._reduced_after},
            self._has_all_reduce and not self._broken,
            complete,
            None if complete else obstacle,
            self._fault,
        )

    def _run_part(self, part: Part, call: Call, args: Any, kwargs: Any) -> Any:
        if self.parts and part is self.parts[0]:
            # The next forward has begun.
            self._thread = None
        else:
            self.parts.append(part)
        return call(*args, **kwargs)

    def _run_reduce(self, name: str, call: Call, args: Any, kwargs: Any) -> Any:
        self._reduced_after.add(self._part)
        self._has_all_reduce |= bool(_ALL_REDUCE_OPERATOR.search(name))
        return call(*args, **kwargs)


class _Marked(NamedTuple):
    """What to do round one part's call. It is worked out beforehand and kept in one place, since
    the multiply before it has emptied the CPU's caches."""

    timer: Timer
    embed: Edge | None
    is_last: bool
    awaits_reduce: bool
    timer_after: Timer
    final_norm: Edge | None


class Marks(_Watcher):
    """Times a plan's regions, each with the timer that `region` gives for its target.

    `ends` holds EMBED and FINAL_NORM, if they are wanted. They go straight onto the tape.
    """

    def __init__(
        self, plan: Plan, region: Callable[[Target], Timer], ends: Collection[str]
    ) -> None:
        super().__init__(plan.blocks, plan.fault, plan.modules)
        self._marked: dict[Part, _Marked] = {}
        for block in plan.blocks:
            first, last = block is plan.blocks[0], block is plan.blocks[-1]
            timer = region(block.target)
            after = region(_norms_after(block)) if plan.times_norms and not last else _NO_REGION
            for part in filter(None, (*block.parts, block.experts_operator)):
                self._marked[part] = _Marked(
                    timer,
                    Edge(SINCE_MODEL_BEGAN, EMBED) if first and EMBED in ends else None,
                    part in plan.last_parts,
                    block in plan.reduced,
                    after,
                    Edge(UNTIL_MODEL_ENDS, FINAL_NORM) if last and FINAL_NORM in ends else None,
                )
        self._all_reduce = region(Target(None, "", ALL_REDUCE))
        self._open_block: Block | None = None
        self._open_timer = _NO_REGION
        # The timer of a reduction that has begun, and the part before it.
        self._reducing: tuple[Timer, Part | None] | None = None

    def remove(self) -> None:
        super().remove()
        # Still open only if the forward failed, and then its own error is the one to pass on.
        timers = self._reducing[0] if self._reducing else _NO_REGION, self._open_timer
        self._reducing, self._open_timer, self._open_block = None, _NO_REGION, None
        for timer in timers:
            timer.__exit__(RuntimeError, RuntimeError(), None)

    def _wrap(self, name: str, call: Call) -> Call:
        if name != _WAIT_OPERATOR:
            return super()._wrap(name, call)

        def wait(*args: Any, **kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            if get_ident() == self._thread:
                self._end_reduce()
            return result

        return wait

    def _run_part(self, part: Part, call: Call, args: Any, kwargs: Any) -> Any:
        if self._reducing:
            # Inductor may move a multiply before the wait, and regions must nest.
            self._end_reduce()
        timer, embed, is_last, awaits_reduce, timer_after, final_norm = self._marked[part]
        if part.block is not self._open_block:
            if embed:
                _mark(embed)
            self._switch(part.block, timer)
        result = call(*args, **kwargs)
        if is_last and not awaits_reduce:
            self._switch(None, timer_after)
            if final_norm:
                _mark(final_norm)
        return result

    def _run_reduce(self, name: str, call: Call, args: Any, kwargs: Any) -> Any:
        is_ours = name != _OPERATOR_WITH_TARGET and _ALL_REDUCE_OPERATOR.search(name)
        self._end_reduce()
        timer = self._all_reduce if is_ours else _NO_REGION
        timer.__enter__()
        self._reducing = timer, self._part
        result = call(*args, **kwargs)
        if not name.startswith(_ASYNC_OPERATORS):
            self._end_reduce()
        return result

    def _end_reduce(self) -> None:
        if self._reducing is None:
            return
        (timer, part), self._reducing = self._reducing, None
        timer.__exit__(None, None, None)
        if self._open_block and part and (marked := self._marked[part]).is_last:
            self._switch(None, marked.timer_after)
            if marked.final_norm:
                _mark(marked.final_norm)

    def _switch(self, block: Block | None, timer: Timer) -> None:
        ended, self._open_timer, self._open_block = self._open_timer, timer, block
        ended.__exit__(None, None, None)
        timer.__enter__()


def _mark(edge: Edge) -> None:
    if (tape := current.get()).open:
        tape.mark(edge)
