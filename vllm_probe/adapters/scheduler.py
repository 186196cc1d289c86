"""A V1 scheduler's steps. They are read from what it returns, so vLLM's statistics may be off.

Nothing here drains vLLM's own counters, and steady decoding needs no Python loop over the batch.
"""

import os
import secrets
from collections import Counter, deque
from collections.abc import Collection
from functools import partial, wraps
from itertools import compress
from time import perf_counter_ns, time_ns
from typing import Any

from vllm_probe.adapters import table, vendor
from vllm_probe.adapters.admission import Admission
from vllm_probe.adapters.batch import ENGINE_BATCH, batch_fields, contexts_of
from vllm_probe.adapters.drafts import count_drafts
from vllm_probe.adapters.patches import Patches
from vllm_probe.adapters.ranks import dp_rank_of
from vllm_probe.adapters.requests import Followed, Requests, bare_id
from vllm_probe.agent.agent import Agent, current_agent
from vllm_probe.agent.engine import EngineExporter
from vllm_probe.agent.features import Feature
from vllm_probe.formats.scheduler import PAUSED, Engine, SchedulerStep
from vllm_probe.timing.steps import Call

# More steps than can overlap, with a batch in each pipeline stage.
_STEPS_KEPT = 32
# Steps with no tokens come a thousand times a second, and are joined into rows of this length.
_WAIT_ROW_US = 100_000
# A shorter wait has no row: a pipeline has such waits between its steps.
_SHORTEST_WAIT_US = 5_000
# Before 0.12, vLLM does not list a step's preemptions.
_UNSAID: Any = object()


def wrap_scheduler_init(init: Call) -> Call:
    """The wrappers go on the instance, and so around a subclass's own methods too."""

    @wraps(init)
    def attaching_init(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if agent := current_agent():
            agent.features.scheduler.run(lambda: watch_scheduler(self, agent, _ids_have_suffix()))

    return attaching_init


def _ids_have_suffix() -> bool:
    from vllm import envs
    from vllm.v1.engine import EngineCoreRequest

    disabled = getattr(envs, "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", False)
    return hasattr(EngineCoreRequest, "external_req_id") and not disabled


def _resumed(cached: Any) -> Collection[str]:
    """From vLLM 0.34 on there is neither field, and a resumed request is listed as new."""
    if hasattr(cached, "resumed_req_ids"):
        return set(cached.resumed_req_ids)
    return list(compress(cached.req_ids, getattr(cached, "resumed_from_preemption", ())))


def _kv_bytes(cache: Any) -> int | None:
    """Where a tensor has `layers`, all lie in one allocation, and each gives the size of that."""
    tensors: Any = getattr(cache, "kv_cache_tensors", ())
    sizes = [getattr(tensor, "size", 0) for tensor in tensors]
    return (max(sizes) if sizes and hasattr(tensors[0], "layers") else sum(sizes)) or None


def watch_scheduler(scheduler: Any, agent: Agent, random_suffix: bool) -> None:
    config, cache = scheduler.scheduler_config, scheduler.kv_cache_config
    groups = len(cache.kv_cache_groups)
    # One block is never given out. Where vLLM gives no size, take each group to keep every token.
    kv_tokens = (cache.num_blocks - 1) * scheduler.block_size // groups if groups else None
    active = getattr(config, "max_num_active_seqs", None)
    engine = Engine(
        run=agent.identity.run,
        host=agent.identity.process.host,
        pid=os.getpid(),
        dp_rank=dp_rank_of(scheduler.parallel_config),
        id_key=secrets.token_hex(16),
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
        kv_blocks=cache.num_blocks,
        kv_block_tokens=scheduler.block_size,
        kv_tokens=getattr(scheduler.cache_config, "kv_cache_size_tokens", None) or kv_tokens,
        max_num_active_seqs=active if active and active < config.max_num_seqs else None,
        kv_groups=groups,
        kv_bytes=_kv_bytes(cache),
        sees=table.causes_seen(vendor.release()),
        is_pooling=scheduler.vllm_config.model_config.runner_type == "pooling",
    )
    exporter = agent.start_engine(engine, partial(bare_id, random_suffix=random_suffix))
    SchedulerWatch(scheduler, exporter, agent.features.scheduler).attach()


class SchedulerWatch:
    """Its wrappers run on the engine's thread, and raise only what the scheduler does."""

    def __init__(self, scheduler: Any, exporter: EngineExporter, feature: Feature) -> None:
        self._scheduler = scheduler
        self._exporter = exporter
        self._feature = feature
        self._run, self._dp_rank = exporter.engine.run, exporter.engine.dp_rank
        processors = getattr(scheduler.vllm_config.model_config, "logits_processors", None)
        self._requests = Requests(exporter, bool(processors))
        self._has_connector = scheduler.connector is not None
        self._admission = Admission(scheduler, exporter.engine, self._guarded)
        # Steps whose output has not come, by their ENGINE_BATCH: the row, each request's tokens,
        # and the requests to look at then.
        self._pending: dict[Any, tuple[SchedulerStep, dict[str, int], list[Followed]]] = {}
        # The tokens and the end of the latest steps, newest first.
        self._recent: deque[tuple[dict[str, int], int]] = deque([({}, 0)], _STEPS_KEPT)
        # Where the next row's interval begins. 0 if no request awaits a step, as in a pause.
        self._row_from_us = 0
        # The unfinished row of a time with requests and no tokens.
        self._wait: SchedulerStep | None = None
        # vLLM's PauseState, which is 0 outside a pause.
        self._pause: Any = 0
        self._updating = False
        # Those that no row has yet. A step with no tokens can preempt too.
        self._preemptions = 0

    def attach(self) -> None:
        patches, scheduler = Patches(), self._scheduler
        with patches.all_or_none():
            patches.apply(table.SCHEDULE, self._wrap_schedule, scheduler)
            patches.apply(table.BUILD_GRAMMAR, self._wrap_grammar, scheduler)
            patches.apply(table.HANDLE_OUTPUT, self._wrap_update, scheduler)
            patches.apply(table.ADD_REQUEST, self._wrap_add, scheduler)
            patches.apply(table.FREE_REQUEST, self._wrap_free, scheduler)
            patches.apply(table.SET_PAUSE, self._wrap_set_pause, scheduler)
            patches.apply(table.RESET_PREFIXES, self._wrap_reset, scheduler)
            self._admission.attach(patches)

    def _wrap_schedule(self, schedule: Call) -> Call:
        feature = self._feature

        @wraps(schedule)
        def timed_schedule(*args: Any, **kwargs: Any) -> Any:
            began_ns = perf_counter_ns()
            output = schedule(*args, **kwargs)
            if feature.on:
                try:
                    self._scheduled(output, began_ns // 1000)
                except Exception as error:
                    self._fail(error)
            return output

        return timed_schedule

    def _wrap_grammar(self, build: Call) -> Call:
        @wraps(build)
        def timed_grammar(output: Any, *args: Any, **kwargs: Any) -> Any:
            began_ns = perf_counter_ns()
            masks = build(output, *args, **kwargs)
            if masks is not None and (step := self._pending.get(getattr(output, ENGINE_BATCH, 0))):
                step[0].grammar_us = (perf_counter_ns() - began_ns) // 1000
            return masks

        return timed_grammar

    def _wrap_update(self, update: Call) -> Call:
        feature = self._feature

        @wraps(update)
        def timed_update(scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
            if not feature.on:
                return update(scheduler_output, *args, **kwargs)
            if getattr(scheduler_output, "scheduled_spec_decode_tokens", None):
                self._guarded(self._count_drafts, scheduler_output, *args, *kwargs.values())
            self._updating, began_ns = True, perf_counter_ns()
            try:
                outputs = update(scheduler_output, *args, **kwargs)
            finally:
                self._updating = False
            try:
                self._updated(scheduler_output, outputs, began_ns // 1000)
            except Exception as error:
                self._fail(error)
            return outputs

        return timed_update

    def _wrap_add(self, add: Call) -> Call:
        @wraps(add)
        def noted_add(request: Any, *args: Any, **kwargs: Any) -> Any:
            # First, as adding a request can also end it.
            self._guarded(self._requests.add, request)
            result = add(request, *args, **kwargs)
            if self._pause:
                self._guarded(self._between_steps)
            return result

        return noted_add

    def _wrap_free(self, free: Call) -> Call:
        @wraps(free)
        def noted_free(request: Any, *args: Any, **kwargs: Any) -> Any:
            self._guarded(self._freed, request)
            return free(request, *args, **kwargs)

        return noted_free

    def _wrap_set_pause(self, set_pause: Call) -> Call:
        @wraps(set_pause)
        def noted_set_pause(pause_state: Any, *args: Any, **kwargs: Any) -> Any:
            result = set_pause(pause_state, *args, **kwargs)
            self._pause = pause_state
            self._guarded(self._between_steps)
            return result

        return noted_set_pause

    def _wrap_reset(self, reset: Call) -> Call:
        @wraps(reset)
        def noted_reset(*args: Any, **kwargs: Any) -> Any:
            if result := reset(*args, **kwargs):
                self._guarded(self._exporter.keep_event, None)
            return result

        return noted_reset

    def _guarded(self, call: Call, *args: Any) -> None:
        if self._feature.on:
            try:
                call(*args)
            except Exception as error:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        """Let go of the requests, and of the mark that would make this engine read as stuck."""
        self._requests = Requests(self._exporter)
        self._pending.clear()
        self._admission.clear()
        self._exporter.in_wait = False
        self._await_step(0)
        self._feature.fail(error)

    def _await_step(self, since_us: int) -> None:
        self._row_from_us = since_us
        self._exporter.await_step(since_us)

    def _scheduled(self, output: Any, began_us: int) -> None:
        schedule_us = perf_counter_ns() // 1000 - began_us
        running, waiting = self._scheduler.get_request_counts()
        total, admission = output.total_num_scheduled_tokens, self._admission
        preempted = getattr(output, "preempted_req_ids", _UNSAID)
        if preempted is _UNSAID:
            preempted = self._requests.newly_preempted(running)
        # vLLM does not look at its queue in a step in which it runs out of cache, nor does it run
        # out in a pause. Preemptions that are listed then come from a reset of the cache.
        if preempted and not (admission.looked_at or self._is_halted(running)):
            self._preempt(preempted, began_us)
            limit: str | None = "kv_cache"
        elif waiting:
            limit = "other" if self._pause else admission.limit(running, waiting, total)
        else:
            limit = None
        if total:
            row = self._begin_step(output, began_us, schedule_us, running, waiting)
            row.limit = limit
        else:
            row = None
            if not self._pending:
                self._note_wait(began_us, PAUSED if self._is_halted(running) else limit)
                row = self._wait
        requests = self._requests
        if row and (waiting or admission.unencoded or (self._has_connector and self._held())):
            self._describe_waits(row, output.num_scheduled_tokens)
        if row and len(requests.families.open) < len(requests.open):
            requests.families.count_once(row, len(requests.open))
        if admission.looked_at or admission.unencoded:
            admission.clear()

    def _describe_waits(self, row: SchedulerStep, tokens: dict[str, int]) -> None:
        """Fill in who waits for what, apart from the limit."""
        admission, requests = self._admission, self._requests
        reasons = admission.blocked(requests.running_adapters) if admission.looked_at else {}
        for request, reason in (admission.unencoded | reasons).items():
            if followed := requests.open.get(request.request_id):
                followed.row.blocked_by = reason
        blocked, row.held = Counter(reasons.values()), self._held()
        # These stop the whole queue, and not only the request that met them.
        stop = next((reason for reason in blocked if reason.startswith("encoder")), None)
        if row.held and row.limit == "kv_cache" and admission.is_jammed_by_held():
            stop = "kv_held"
        if stop:
            blocked[stop] += row.waiting - len(reasons)
        row.blocked = dict(+blocked) or None
        row.unencoded = sum(
            each.status.name == "RUNNING" and each.request_id not in tokens
            for each in admission.unencoded
        )
        row.adapters = requests.adapters

    def _held(self) -> int:
        """The scheduler keeps an ended request until its cache has been fetched."""
        if not self._has_connector:
            return 0
        return max(0, len(self._scheduler.requests) - sum(self._scheduler.get_request_counts()))

    def _begin_step(
        self, output: Any, began_us: int, schedule_us: int, running: int, waiting: int
    ) -> SchedulerStep:
        if self._wait:
            self._end_wait(self._wait, began_us)
        exporter, requests = self._exporter, self._requests
        tokens, number = output.num_scheduled_tokens, exporter.next_step
        exporter.next_step = number + 1
        step = SchedulerStep(
            self._run, self._dp_rank, number, time_ns() // 1000 - schedule_us, began_us, 0, 0,
            schedule_us, 0, running, waiting, self._kv_usage(), len(tokens), 0, 0, 0, 0,
        )  # fmt: skip
        if output.scheduled_new_reqs or requests.preempted or self._admission.looked_at:
            new = [request.req_id for request in output.scheduled_new_reqs]
            requests.admit([*new, *_resumed(output.scheduled_cached_reqs)], tokens, step)
            step.adapters = requests.adapters
        step.options = requests.options.bits
        prefills, expected = (
            requests.take_prefills(tokens, step) if requests.prefilling else ([], [])
        )
        told = batch_fields(
            output.total_num_scheduled_tokens, contexts_of(output), prefills, number, step.options
        )
        _, _, step.prefill_tokens, step.decode_tokens, _, _, step.decode_context, attention, _ = (
            told
        )
        if prefills:
            step.prefills, step.prefill_attention = len(prefills), attention
            step.prefill_context = sum(context for _, context in prefills)
        if self._preemptions:
            step.preemptions, self._preemptions = self._preemptions, 0
        if not self._row_from_us:
            self._await_step(began_us)
        elif len(self._pending) >= _STEPS_KEPT:
            raise RuntimeError("this engine's outputs do not come with the batch that made them")
        setattr(output, ENGINE_BATCH, told)
        self._pending[told] = step, tokens, expected
        return step

    def _kv_usage(self) -> float:
        return int(self._scheduler.kv_cache_manager.usage * 10_000 + 0.5) / 10_000

    def _preempt(self, ids: set[str], now_us: int) -> None:
        self._preemptions += len(ids)
        for request_id in ids:
            followed = self._requests.preempt(request_id, self._last_end(request_id), now_us)
            for _, tokens, expected in self._pending.values():
                if followed and request_id in tokens:
                    expected.append(followed)

    def _count_drafts(self, output: Any, model_output: Any, *_: Any) -> None:
        if pending := self._pending.get(getattr(output, ENGINE_BATCH, 0)):
            step, requests = pending[0], self._requests
            open_ids = requests.open if requests.next_step_at_last_end > step.step else None
            count_drafts(step, output, model_output, open_ids)

    def _updated(self, output: Any, outputs: dict[int, Any], began_us: int) -> None:
        now_us, requests = perf_counter_ns() // 1000, self._requests
        pending = self._pending.pop(getattr(output, ENGINE_BATCH, 0), None)
        if pending is None:
            if requests.ended or (self._wait and self._wait.held > self._held()):
                self._between_steps()
            return
        step, tokens, expected = pending
        step.update_us, step.elapsed_us = now_us - began_us, now_us - step.monotonic_us
        step.interval_us = now_us - self._row_from_us
        for of_client in outputs.values():
            step.streams += len(of_client.outputs)
        if expected:
            requests.see_tokens(expected, step, now_us)
        if requests.ended:
            # An embedding, or a request that failed, has an output and no token.
            step.streams -= sum(each.row.first_token_us is None for each in requests.ended)
            requests.keep_ended(now_us, step)
        if step.streams > 0:
            # With pipeline stages a request is not in every step. The oldest speaks for all.
            step.token_gap_us = now_us - self._last_end(next(iter(tokens)))
        else:
            step.streams = 0
        self._recent.appendleft((tokens, now_us))
        self._row_from_us = now_us if requests.begun or self._pending else 0
        self._exporter.keep_step(step, self._row_from_us)
        if self._pause:
            self._between_steps()

    def _last_end(self, request_id: str) -> int:
        """The end of the latest step that had this request, or else of the latest step."""
        for tokens, end_us in self._recent:
            if request_id in tokens:
                return end_us
        return self._recent[0][1]

    def _freed(self, request: Any) -> None:
        self._requests.end(request)
        if not self._updating:
            self._between_steps()

    def _is_halted(self, running: int) -> bool:
        """The other kind of pause lets the running requests end."""
        return bool(self._pause) and (not running or self._pause.name == "PAUSED_ALL")

    def _between_steps(self) -> None:
        """Note an abort, a pause, or an arrival in a pause: no step need follow any of them."""
        now_us = perf_counter_ns() // 1000
        self._requests.keep_ended(now_us)
        if self._pending:
            return
        halted = self._is_halted(self._scheduler.get_request_counts()[0])
        if halted:
            self._note_wait(now_us, PAUSED)
        elif self._wait:
            self._note_wait(now_us, self._wait.limit)
        if halted or not self._requests.begun:
            self._await_step(0)

    def _note_wait(self, now_us: int, limit: str | None) -> None:
        """Begin, extend or end the row of a time in which no step has tokens."""
        (running, waiting), held = self._scheduler.get_request_counts(), self._held()
        if wait := self._wait:
            has_changed = (running, waiting, held) != (wait.running, wait.waiting, wait.held)
            # A shorter row would be dropped, and its time with it.
            longest_us = _SHORTEST_WAIT_US if has_changed else _WAIT_ROW_US
            is_over = not (running or waiting or held) or (wait.limit == PAUSED) != (
                limit == PAUSED
            )
            if is_over or now_us - wait.monotonic_us >= longest_us:
                self._end_wait(wait, now_us)
        if running or waiting or held:
            began_us = self._row_from_us or now_us
            wait = self._wait = self._wait or SchedulerStep(
                self._run, self._dp_rank, 0, time_ns() // 1000 - (now_us - began_us), began_us,
                0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, decode_context=0,
            )  # fmt: skip
            wait.running, wait.waiting, wait.held, wait.limit = running, waiting, held, limit
            wait.kv_usage, self._exporter.in_wait = self._kv_usage(), True

    def _end_wait(self, wait: SchedulerStep, now_us: int) -> None:
        exporter, length_us = self._exporter, now_us - wait.monotonic_us
        self._wait, exporter.in_wait = None, False
        if length_us < _SHORTEST_WAIT_US:
            return
        wait.step, wait.elapsed_us, wait.interval_us = exporter.next_step, length_us, length_us
        wait.preemptions, self._preemptions = self._preemptions, 0
        self._row_from_us = now_us if self._row_from_us else 0
        exporter.next_step += 1
        exporter.keep_wait(wait)
        if wait.limit == PAUSED:
            # This keeps the pause out of the next time between tokens.
            moved = [(tokens, end_us + length_us) for tokens, end_us in self._recent]
            self._recent = deque(moved, _STEPS_KEPT)
