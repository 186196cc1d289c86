"""Times what happens inside a worker's phases of start-up, and saves the whole when it is over."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any

from vllm_probe.adapters import installed, table
from vllm_probe.adapters.patches import Patches, Wrap, apply_each, name_on
from vllm_probe.agent.agent import Agent, current_agent
from vllm_probe.agent.startup import add_up, timed_phase
from vllm_probe.crash.environment import cgroup_cpu_limit
from vllm_probe.formats.state import StartupNotes
from vllm_probe.timing.steps import Call

# By a generation config's key: the option that it turns on, and the value that turns nothing on.
_SAMPLING_DEFAULTS = {
    "top_p": ("top_p", 1),
    "top_k": ("top_k", 0),
    "repetition_penalty": ("penalties", 1),
    "presence_penalty": ("penalties", 0),
    "frequency_penalty": ("penalties", 0),
    "min_p": ("logits_processors", 0),
}


def time_worker(worker: Any) -> None:
    """Call it before the worker loads its model."""
    apply_each([(table.DOWNLOAD_WEIGHTS, _wrap_download), (table.COMPILE, _wrap_compile)])
    if name_on(runner := getattr(worker, "model_runner", None), table.CAPTURE_GRAPHS):
        Patches().apply(table.CAPTURE_GRAPHS, _wrap_capture, runner)


def note_threads(agent: Agent) -> None:
    """Call it in a worker that has started, as vLLM sizes torch's pool on the way."""
    threads = sys.modules["torch"].get_num_threads()
    agent.state.startup.observed |= {"torch_threads": threads, "cpu_limit": cgroup_cpu_limit()}


def front_end_wrappers() -> list[tuple[table.Entry, Wrap]]:
    entry = table.READ_SAMPLING_DEFAULTS
    return [(entry, _wrap_sampling_defaults)] * installed.is_loaded(entry)


def save_startup(agent: Agent, ended_s: float, is_command: bool) -> None:
    """For an API server's agent. Another program may have done anything before it started vLLM."""
    agent.state.publish()
    notes = [state.startup for each in agent.peers.members() if (state := each.state())]
    startup = add_up(notes, ended_s) if is_command else None
    observed = {name: value for each in notes for name, value in each.observed.items()}
    agent.folder.put(
        agent.features.manifest, partial(agent.manifest.add_startup, startup, observed)
    )
    # Several API servers would each export them, and a scrape would add them up.
    if startup and agent.peers.is_first_to_say("started"):
        for phase, seconds in startup.phases_s.items():
            agent.counters.set("startup_seconds", (phase,), seconds)


def _notes() -> StartupNotes:
    agent = current_agent()
    return agent.state.startup if agent else StartupNotes()


def _wrap_download(download: Call) -> Call:
    @wraps(download)
    def timed_download(*args: Any, **kwargs: Any) -> Any:
        began_s = time.time()
        with timed_phase(_notes(), "download"):
            folder = download(*args, **kwargs)
        if agent := current_agent():
            with agent.features.startup:
                # The hub's cache links each file into this folder once it has been downloaded.
                is_new = any(path.lstat().st_mtime >= began_s for path in Path(folder).iterdir())
                _notes().weights_cached = not is_new and _notes().weights_cached is not False
        return folder

    return timed_download


def _wrap_compile(monitor: Call) -> Call:
    @contextmanager
    def timed_compile(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with timed_phase(_notes(), "compile"), monitor(*args, **kwargs) as entered:
            yield entered
        if agent := current_agent():
            agent.features.startup.run(_note_compile_cache)

    return timed_compile


def _note_compile_cache() -> None:
    """vLLM counts what it compiles with its own backend, or ahead of time."""
    from vllm.compilation.counter import compilation_counter as counter

    if counter.num_aot_compiles or counter.num_cache_entries_updated:
        _notes().compile_cached = False
    elif _notes().compile_cached is None and (counter.num_backend_compilations or _loads_ahead()):
        _notes().compile_cached = True


def _loads_ahead() -> bool:
    from vllm import envs

    return bool(getattr(envs, "VLLM_USE_AOT_COMPILE", False))


def _wrap_capture(capture: Call) -> Call:
    @wraps(capture)
    def timed_capture(*args: Any, **kwargs: Any) -> Any:
        with timed_phase(_notes(), "graphs"):
            return capture(*args, **kwargs)

    return timed_capture


def _wrap_sampling_defaults(read: Call) -> Call:
    """Calling it again could ask the hub, so the answer that vLLM gets is noted."""

    @wraps(read)
    def noted_read(*args: Any, **kwargs: Any) -> Any:
        defaults = read(*args, **kwargs)
        if (agent := current_agent()) and agent.identity.process.role != "api_server":
            with agent.features.startup:
                own = _SAMPLING_DEFAULTS.items()
                on = {name for key, (name, off) in own if defaults.get(key, off) not in (off, -1)}
                agent.state.startup.observed["sampling_defaults"] = sorted(on)
        return defaults

    return noted_read
