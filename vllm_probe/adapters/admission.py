"""Sees why a V1 scheduler left requests waiting, which vLLM does not say."""

from collections.abc import Callable
from typing import Any

from vllm_probe.adapters import table
from vllm_probe.adapters.patches import Patches, name_on
from vllm_probe.formats.scheduler import Engine
from vllm_probe.timing.steps import Call


class Admission:
    """Notes the waiting requests that one call of `schedule` looks at, and any refusal of cache.

    Every running request asks for cache too, before those that wait. So that call is wrapped only
    from the first look at a queue until `clear`. `guarded` makes a call that must not raise.
    """

    def __init__(self, scheduler: Any, engine: Engine, guarded: Callable[..., None]) -> None:
        self.looked_at: list[Any] = []
        self._refused = False
        self._scheduler = scheduler
        self._engine = engine
        self._guarded = guarded
        self._while_admitting = Patches()

    def attach(self, patches: Patches) -> None:
        for queue in vars(self._scheduler).values():
            if name_on(type(queue), table.PEEK_AT_QUEUE):
                patches.apply(table.PEEK_AT_QUEUE, self._wrap_peek, queue)
        patches.apply(table.CHECK_FIT, self._wrap_ask_for_cache, self._scheduler.kv_cache_manager)

    def clear(self) -> None:
        self._while_admitting.undo()
        self.looked_at, self._refused = [], False

    def limit(self, running: int, waiting: int, tokens: int) -> str:
        """One of QUEUE_LIMITS, for a step of `tokens` that preempted nothing."""
        scheduler, engine = self._scheduler, self._engine
        if self._refused:
            return "kv_cache"
        # A session that waits for more input keeps its place.
        places = running + getattr(scheduler, "num_waiting_for_streaming_input", 0)
        if places >= (engine.max_num_active_seqs or engine.max_num_seqs):
            return "max_num_seqs"
        room = scheduler.max_num_scheduled_tokens - tokens
        last = self.looked_at[-1] if self.looked_at else None
        if last is None or last.status.name == "RUNNING":
            # It stopped short of the queue's end. Drafts can use up the budget with room to spare.
            passed_over = {each for each in self.looked_at if each.status.name != "RUNNING"}
            return "token_budget" if len(passed_over) < waiting and room < tokens else "other"
        # A chunk may have to end with a block.
        chunked = scheduler.scheduler_config.enable_chunked_prefill
        needed = min(engine.kv_block_tokens, last.num_tokens) if chunked else last.num_tokens
        if last.status.name in ("WAITING", "PREEMPTED") and room < needed:
            return "token_budget"
        # A preempted request is passed over until the output of its last step has come.
        return "kv_cache" if last.status.name == "PREEMPTED" else "other"

    def _wrap_peek(self, peek: Call) -> Call:
        def noted_peek(*args: Any, **kwargs: Any) -> Any:
            request = peek(*args, **kwargs)
            self._guarded(self._look_at, request)
            return request

        return noted_peek

    def _look_at(self, request: Any) -> None:
        if not self.looked_at:
            manager = self._scheduler.kv_cache_manager
            self._while_admitting.apply(table.ALLOCATE_SLOTS, self._wrap_ask_for_cache, manager)
        self.looked_at.append(request)

    def _wrap_ask_for_cache(self, ask: Call) -> Call:
        def noted_ask(*args: Any, **kwargs: Any) -> Any:
            answer = ask(*args, **kwargs)
            if answer is None or answer is False:
                self._refused = True
            return answer

        return noted_ask
