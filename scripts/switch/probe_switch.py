"""bench_server.py's vLLM plugin: turns the probe on and off in every process of a live server.

Two launches of one command differ by more than the probe costs, so both sides must be one launch.
Every process goes by the host's clock, so the switch itself needs no thread or file.
"""

import json
import os
import sys
import time
from operator import attrgetter

WINDOW_S = 1.0
# Each side goes first equally often, so that a drift cancels.
PATTERN = (True, False, False, True)
WORKER_METHODS = ("execute_model", "sample_tokens")
# The two wrappers that run once a request stay on, so that every request that is added also ends.
SCHEDULER_METHODS = ("schedule", "get_grammar_bitmask", "update_from_output")


def is_on(moment_s):
    return PATTERN[int(moment_s / WINDOW_S) % len(PATTERN)]


def seconds_until_on():
    now_s = then_s = time.monotonic()
    while not is_on(then_s):
        then_s = (int(then_s / WINDOW_S) + 1) * WINDOW_S
    return then_s - now_s


def register():
    if "SWITCH_TOTALS" not in os.environ:
        return
    from vllm_probe.agent.agent import current_agent
    from vllm_probe.agent.thread import AgentThread
    from vllm_probe.stalls.loop import LoopWatch

    run_tasks, schedule = AgentThread._run_tasks, LoopWatch._schedule

    def run_tasks_while_on(thread):
        """Work that falls due while the probe is off is done, and counted, once it is on."""
        if (off_s := seconds_until_on()) and (agent := current_agent()):
            agent.stalls.gc.remove()
            agent.features.deliveries.on = False
            time.sleep(off_s)
            agent.features.deliveries.on = True
            agent.stalls.gc.install()
        return run_tasks(thread)

    def schedule_while_on(watch, now_ns):
        period_ns = watch._period_ns
        watch._period_ns += int(seconds_until_on() * 1e9)
        schedule(watch, now_ns)
        watch._period_ns = period_ns

    AgentThread._run_tasks, LoopWatch._schedule = run_tasks_while_on, schedule_while_on
    if module := sys.modules.get("vllm.v1.worker.worker_base"):
        wrapper = module.WorkerWrapperBase
        wrapper.execute_model = switching(wrapper.execute_model, "worker", WORKER_METHODS)
    if module := sys.modules.get("vllm.v1.engine.core"):
        engine = module.EngineCore
        step = switching(engine.step, "scheduler", SCHEDULER_METHODS)
        step = switching(step, "scheduler.waiting", ("peek_request",))
        engine.step = noting_cpu_time(step, current_agent)


def noting_cpu_time(step, current_agent):
    """At each window's first step, add the engine's totals so far to the file SWITCH_TOTALS."""
    window = steps = 0

    def noted_step(self, *args):
        nonlocal window, steps
        if (now := int(time.monotonic() / WINDOW_S)) != window:
            window, agent = now, current_agent()
            totals = {"window": now, "steps": steps, "engine_s": time.thread_time()}
            totals["background_s"] = agent.threads.cpu_s()
            totals["serving_s"] = agent.recorder.steps.overhead_ns / 1e9 if agent.recorder else 0
            with open(os.environ["SWITCH_TOTALS"], "a") as file:
                print(json.dumps(totals), file=file)
        steps += 1
        return step(self, *args)

    return noted_step


def switching(step, part, names):
    """Before each step, put the probe's wrappers on one of the caller's parts or take them off."""
    removed = {}

    def switched_step(self, *args):
        methods = vars(attrgetter(part)(self))
        if is_on(time.monotonic()):
            methods.update(removed)
            removed.clear()
        elif not removed:
            removed.update({name: methods.pop(name) for name in names})
        return step(self, *args)

    return switched_step
