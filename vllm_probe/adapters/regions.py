"""The regions of a loaded model, and the wrappers and marks that time them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from vllm_probe.adapters import table
from vllm_probe.adapters.patches import Patches, name_on
from vllm_probe.formats.names import ALL_REDUCE, DRAFT, EMBED, FINAL_NORM, LOGITS, MOE, NORMS
from vllm_probe.timing.blocks import compiled_blocks
from vllm_probe.timing.generated import Call
from vllm_probe.timing.layers import LayerWrappers
from vllm_probe.timing.marks import Fault, Plan, Survey
from vllm_probe.timing.structure import (
    Target,
    find_targets,
    has_projections_outside_blocks,
    is_compiled,
    is_experts,
    is_instance_of,
)
from vllm_probe.timing.tape import Timer

_SEPARATE_NORMS = {"layer.input_norm", "layer.post_attn_norm"}


class ModelRegions:
    """A compiled model's regions are known only once a survey has seen it run."""

    def __init__(self, runner: Any, model: Any, marks_failed: Fault) -> None:
        found = list(find_targets(model))
        self._targets = [*found, *_experts_targets(found), *_outer_targets(runner, model)]
        self.compiled = any(target.compiled for target in self._targets)
        blocks = compiled_blocks(self._targets)
        self._survey = Survey(blocks, marks_failed) if blocks else None
        self._layers_hold_more = has_projections_outside_blocks(model, self._targets)
        self._plan: Plan | None = None

    @property
    def awaits_survey(self) -> bool:
        return self._survey is not None

    @property
    def obstacle(self) -> str | None:
        return self._plan.obstacle if self._plan else None

    @property
    def names(self) -> set[str]:
        """All that the model has, whether or not it can be timed."""
        names = {target.name for target in self._targets}
        return (names - _SEPARATE_NORMS) | {NORMS} if self._plan else names

    @property
    def timeable(self) -> list[Target]:
        return [*self._wrappable(), *(self._plan.targets() if self._plan else ())]

    @property
    def ends(self) -> set[str]:
        """The compiled regions before and after the layers, if every layer's marks are known."""
        if not (self._plan and self._plan.times_norms):
            return set()
        # The last pipeline stage may hold the embedding too, for its tied output head.
        wanted = (FINAL_NORM, *[EMBED] * (self._plan.blocks[0].target.layer == 0))
        return {
            target.name for target in self._targets if target.compiled and target.name in wanted
        }

    def wrappers(
        self, names: set[str], region: Callable[[Target], Timer], ends: Collection[str] = ()
    ) -> LayerWrappers:
        """Wrappers that time the regions with these names."""
        return LayerWrappers(
            [target for target in self._wrappable() if target.name in names],
            lambda target: region(target) if target.name in names else nullcontext(),
            self._plan,
            ends,
        )

    @contextmanager
    def surveying(self) -> Iterator[None]:
        """Watch the forwards of a start-up phase, the one that compiles the model included."""
        survey, patches = self._survey, Patches()
        if survey is None:
            yield
            return
        try:
            patches.apply(table.LOAD_GENERATED_CODE, partial(_wrap_load, survey))
        except Exception as error:
            survey.fail(error)
        survey.install()
        try:
            yield
        finally:
            survey.remove()
            patches.undo()

    def end_survey(self, must: bool) -> bool:
        """End it if it has seen the model run, or if it `must`. Returns whether this ended it."""
        survey = self._survey
        if survey is None or not (survey.parts or must):
            return False
        self._survey, self._plan = None, survey.plan(self._layers_hold_more)
        return True

    def _wrappable(self) -> list[Target]:
        """The experts' operator needs a wrapper only where marks miss their block."""
        marked = {MOE} & {block.target.name for block in self._plan.blocks} if self._plan else ()
        return [
            target for target in self._targets if not target.compiled and target.name not in marked
        ]


def _wrap_load(survey: Survey, load: Call) -> Any:
    def load_then_watch(*args: Any, **kwargs: Any) -> Any:
        module = load(*args, **kwargs)
        try:
            survey.code.add(module)
        except Exception as error:
            survey.fail(error)
        return module

    return staticmethod(load_then_watch)


def _experts_targets(targets: list[Target]) -> Iterator[Target]:
    """What runs inside the experts' operator, which Dynamo leaves shut."""
    for block in (target for target in targets if target.name == MOE and target.compiled):
        modules = filter(is_experts, block.owner.modules())
        for runner in dict.fromkeys(getattr(module, "runner", module) for module in modules):
            method = name_on(runner, table.RUN_EXPERTS)
            if method and _calls_operator(runner):
                yield Target(runner, method, MOE, block.layer)


def _calls_operator(runner: Any) -> bool:
    for name in ("_forward_entry", "moe_forward"):
        if hasattr(runner, name):
            return is_instance_of(getattr(runner, name), "OpOverloadPacket", "OpOverload")
    # Before vLLM 0.17 the experts have no runner, and always call it on a GPU.
    return any(weight.is_cuda for weight in runner.parameters())


def _outer_targets(runner: Any, model: Any) -> Iterator[Target]:
    from vllm.distributed import get_pp_group, get_tp_group

    if hasattr(model, "compute_logits") and get_pp_group().is_last_rank:
        yield Target(model, "compute_logits", LOGITS)
    if getattr(runner, "speculator", None) is not None:
        yield Target(runner.speculator, "propose", DRAFT)
    elif getattr(runner, "drafter", None) is not None:
        yield Target(runner, "propose_draft_token_ids", DRAFT)
    group = get_tp_group()
    if group.world_size > 1:
        # Compiled code reaches the group only through the custom op, which CPU does not use.
        if getattr(group, "use_custom_op_call", False):
            yield Target(group, "_all_reduce_out_place", ALL_REDUCE)
        else:
            compiled = any(map(is_compiled, model.modules()))
            yield Target(group, "all_reduce", ALL_REDUCE, compiled=compiled)
