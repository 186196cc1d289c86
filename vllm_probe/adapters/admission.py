"""Sees why a V1 scheduler left requests waiting, which vLLM does not say."""

from collections.abc import Callable, Collection
from typing import Any

from vllm_probe.adapters import table
from vllm_probe.adapters.patches import Patches, name_on
from vllm_probe.formats.scheduler import Engine
from vllm_probe.timing.steps import Call

# By a waiting request's status. The second is the first one's older name.
_BLOCKED = {
    "WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR": "grammar",
    "WAITING_FOR_FSM": "grammar",
    "WAITING_FOR_REMOTE_KVS": "kv_fetch",
}


class Admission:
    """Notes the waiting requests that one call of `schedule` looks at, and any refusal of cache.

    Every running request asks for cache too, before those that wait. So that call is wrapped only
    from the first look at a queue until `clear`. `guarded` makes a call that must not raise.
    """

    def __init__(self, scheduler: Any, engine: Engine, guarded: Callable[..., None]) -> None:
        self.looked_at: list[Any] = []
        # The requests that the encoder had no room for, each with what it lacked.
        self.unencoded: dict[Any, str] = {}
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
        encoder_cache = getattr(self._scheduler, "encoder_cache_manager", None)
        if encoder_cache is not None and "encoder" in self._engine.sees:
            patches.apply(table.ASK_FOR_ENCODER, self._wrap_ask_for_encoder, encoder_cache)

    def clear(self) -> None:
        self._while_admitting.undo()
        self.looked_at, self.unencoded, self._refused = [], {}, False

    def blocked(self, running_adapters: Collection[int]) -> dict[Any, str]:
        """The requests that were passed over for a reason of their own, with that reason."""
        lora = self._scheduler.lora_config
        is_full = lora is not None and len(running_adapters) >= lora.max_loras
        reasons = {}
        for request in self.looked_at:
            status, adapter = request.status.name, request.lora_request
            if status in _BLOCKED:
                reasons[request] = _BLOCKED[status]
            elif status != "RUNNING" and request in self.unencoded:
                reasons[request] = self.unencoded[request]
            elif is_full and adapter and adapter.lora_int_id not in running_adapters:
                reasons[request] = "lora"
        return reasons

    def is_jammed_by_held(self) -> bool:
        """Whether most of the cache in use belongs to requests that have ended."""
        requests = self._scheduler.requests.values()
        held = sum(each.num_computed_tokens for each in requests if each.is_finished())
        return 2 * held > sum(each.num_computed_tokens for each in requests)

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

    def _wrap_ask_for_encoder(self, ask: Call) -> Call:
        def noted_ask(*args: Any, **kwargs: Any) -> Any:
            answer = ask(*args, **kwargs)
            if not answer:
                self._guarded(self._note_unencoded, *args)
            return answer

        return noted_ask

    def _note_unencoded(self, request: Any, item: int, budget: int, *_: object) -> None:
        fits_step = request.get_num_encoder_embeds(item) <= budget
        self.unencoded[request] = "encoder_cache" if fits_step else "encoder_budget"

    def _wrap_ask_for_cache(self, ask: Call) -> Call:
        def noted_ask(*args: Any, **kwargs: Any) -> Any:
            answer = ask(*args, **kwargs)
            if answer is None or answer is False:
                self._refused = True
            return answer

        return noted_ask
