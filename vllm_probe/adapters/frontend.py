"""The process that configures an engine: an API server, a launcher or an offline script."""

import asyncio
import multiprocessing
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from vllm_probe.adapters import api_stages, installed, outputs, startup_times, table, unrecorded
from vllm_probe.adapters.patches import PATCHES, apply_each
from vllm_probe.adapters.scrape import export_metrics
from vllm_probe.adapters.startup import note_imports, start_agent
from vllm_probe.adapters.vendor import is_v0, why_unsupported
from vllm_probe.agent.agent import Agent, current_agent
from vllm_probe.agent.api_times import Stages
from vllm_probe.agent.groups import GroupPoster
from vllm_probe.agent.launch import find_launch, start_own_launch
from vllm_probe.agent.metrics.exposition import Reading
from vllm_probe.agent.segment import Stamp
from vllm_probe.agent.startup import note_span
from vllm_probe.redact.redactor import remember_secrets
from vllm_probe.stalls.loop import LoopWatch
from vllm_probe.stalls.unread import unread_request
from vllm_probe.timing.steps import Call


def _is_server_command() -> bool:
    # An embedding program may have left argv empty.
    return sys.argv[1:2] == ["serve"] or "".join(sys.argv[:1]).endswith("api_server.py")


def _was_started_by_vllm() -> bool:
    """Whether this is one of a server's several API processes, or V0's engine process."""
    process = multiprocessing.current_process()
    target = getattr(getattr(process, "_target", None), "__name__", None)
    return process.name.startswith("ApiServer_") or target == "run_mp_engine"


def name_v0_launch() -> None:
    """V0 starts its engine's process before it configures anything, so that is too late."""
    if _is_server_command() and multiprocessing.parent_process() is None:
        start_own_launch()
    else:
        find_launch()


def wrap_parse_arguments(from_cli_args: Any) -> Any:
    """The parsed arguments are the only place that has the API key, however it was given."""

    @wraps(from_cli_args.__func__)
    def remembering_secrets(cls: type, *args: Any, **kwargs: Any) -> Any:
        with suppress(Exception):
            remember_secrets([args, kwargs])
        return from_cli_args.__func__(cls, *args, **kwargs)

    return classmethod(remembering_secrets)


def wrap_create_config(patch_engine: Callable[[], None], create: Call) -> Call:
    """`vllm --help` loads plugins too. Only a process that gets here is starting an engine."""

    @wraps(create)
    def create_engine_config(*args: Any, **kwargs: Any) -> Any:
        began_s = time.monotonic()
        config = create(*args, **kwargs)
        ended_s = time.monotonic()
        if current_agent() is None and not _was_started_by_vllm():
            start_own_launch()
        if agent := start_agent("launcher" if _is_server_command() else "script", config):
            note_imports(agent, began_s)
            note_span(agent.state.startup, "config", began_s, ended_s)
            if why := why_unsupported():
                agent.blind_spots.report("unsupported_vllm", f"Nothing is recorded: {why}")
            else:
                patch_engine()
                apply_each(startup_times.front_end_wrappers())
                unrecorded.check_table(agent)
            with agent.features.metrics:
                export_metrics(_readings, _scrape_failed, PATCHES)
            if "uvicorn" in sys.modules:
                with agent.features.event_loop:
                    PATCHES.apply(table.SERVE_HTTP, partial(_wrap_main_loop, config))
        return config

    return create_engine_config


def _readings() -> list[Reading]:
    agent = current_agent()
    return agent.readings() if agent and agent.features.metrics.on else []


def _scrape_failed(error: Exception) -> None:
    if agent := current_agent():
        agent.features.metrics.fail(error)


def _wrap_main_loop(config: Any, main_loop: Call) -> Call:
    """Starting the engine holds the loop for minutes, so the watch begins when serving does."""

    @wraps(main_loop)
    async def watched_main_loop(server: Any, *args: Any, **kwargs: Any) -> Any:
        agent = current_agent()
        if agent is None:
            return await main_loop(server, *args, **kwargs)
        agent.identity.become("api_server")
        agent.peers.own.segment.stamp(Stamp.BEGAN_SERVING)
        agent.announce()
        save = partial(startup_times.save_startup, agent, time.monotonic(), _is_server_command())
        agent.thread.put(agent.features.startup, save)
        with agent.features.attendance:
            unrecorded.check_engine(agent, config.parallel_config)
        if not (is_v0() or why_unsupported()):
            with agent.features.deliveries:
                parallel = config.parallel_config
                local = parallel.data_parallel_size_local >= parallel.data_parallel_size
                agent.deliveries.share_clock = local
                stages = api_stages.wrappers(config)
                apply_each(each for each in stages if installed.is_loaded(each[0]))
            apply_each(outputs.WRAPPERS)
            with agent.features.traces:
                observability = getattr(config, "observability_config", None)
                if getattr(observability, "otlp_traces_endpoint", None):
                    agent.start_tracing()
        watch = agent.features.event_loop.run(partial(_watch_loop, agent, server.config))
        try:
            return await main_loop(server, *args, **kwargs)
        finally:
            if watch:
                watch.stop()
            # Where there are several API servers, it is their parent that stops the engines.
            agent.finish_spans()
            # These have no later place to mark a stop. After a death, that is left to be reported.
            if (is_v0() or why_unsupported()) and not agent.peers.dead():
                with agent.orderly_stop({}):
                    pass

    return watched_main_loop


def _watch_loop(agent: Agent, config: Any) -> LoopWatch:
    """Watch the loop while it has a request. Each new connection gets uvicorn's `loaded_app`."""
    stalls, app = agent.stalls, config.loaded_app
    watch = LoopWatch(asyncio.get_running_loop(), stalls.threshold_s, stalls.gc, stalls.report)
    groups = GroupPoster(agent.peers.own.segment.names, agent.settings.group_header)

    async def watched_app(scope: Any, receive: Any, send: Any) -> None:
        with agent.features.event_loop:
            # `send` is a method of uvicorn's object for this request.
            transport = getattr(getattr(send, "__self__", None), "transport", None)
            if not watch.is_watching and (pause := unread_request(transport)):
                stalls.report(pause)
        watch.work_begins()
        post = partial(groups.post, path=scope.get("path", ""), headers=scope.get("headers", ()))
        is_post = scope.get("method") == "POST"
        token = api_stages.current_stages.set(Stages(post) if is_post else None)
        try:
            await app(scope, receive, send)
        finally:
            api_stages.current_stages.reset(token)
            watch.work_ends()

    agent.threads.start("loop", partial(agent.features.event_loop.run, watch.run))
    config.loaded_app = watched_app
    return watch
