"""Reads public logs of a GPU's steps as the rows that the probe would have saved.

The logs are those of github.com/KevinCheung2259/vllm, branch exp-v0.9.1, under
exp/profiling_result_*: a JSON line for each step, with each request's chunk and context.
"""

import json
import lzma
from collections import defaultdict, deque
from itertools import zip_longest
from typing import NamedTuple

from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.scheduler import SchedulerStep


class Log(NamedTuple):
    name: str
    steps: list[SchedulerStep]
    requests: list[RequestRow]

    @property
    def gpu(self):
        """The name up to the budget, as in `h100_qwen32b_2048`."""
        words = self.name.split("_")
        return tuple(words[: next((n for n, w in enumerate(words) if n and w.isdigit()), 1)])

    @property
    def budget(self):
        return max(step.prefill_tokens + step.decode_tokens for step in self.steps)


def read_log(path):
    """A request has no id there, so it is followed by its computed and its cached tokens."""
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as file:
        rows = [row for line in file if line.strip() and (row := json.loads(line))["chunk_sizes"]]
    steps, requests, running, arrivals_us, end_us = [], [], {}, deque(), 0
    for number, (row, following) in enumerate(zip_longest(rows, rows[1:])):
        began_us, before_us = round(1e6 * row["timestamp"]), end_us
        was_busy = began_us == before_us
        end_us = began_us + round(
            1000 * (row["schedule_duration_ms"] + row["model_run_duration_ms"])
        )
        chunks = list(zip(row["chunk_sizes"], *_progress(row), strict=True))
        if following and any(
            computed > cached for computed, cached in zip(*_progress(following), strict=True)
        ):
            end_us = round(1e6 * following["timestamp"])
        # It is known only between which two steps a request came.
        new = sum(not running.get((computed, cached)) for _, computed, cached in chunks)
        came = new + row["num_waiting_reqs"] - len(arrivals_us)
        since_us = steps[-1].monotonic_us if was_busy else began_us
        arrivals_us += [
            since_us + (began_us - since_us) * (n + 1) // (came + 1) for n in range(came)
        ]
        step = SchedulerStep(
            "log", 0, number, began_us, began_us, end_us - began_us, end_us - began_us, 0, 0,
            len(chunks), row["num_waiting_reqs"], 0, len(chunks), 0, 0, 0, end_us - began_us,
            decode_context=0, prefill_attention=0,
        )  # fmt: skip
        continued = defaultdict(list)
        for tokens, computed, cached in chunks:
            if is_known := bool(running.get((computed, cached))):
                request = running[computed, cached].pop(0)
            else:
                at_us = arrivals_us.popleft() if arrivals_us else began_us
                request = RequestRow(
                    "log", 0, str(len(requests)), at_us, at_us, 0, 0, 0, 0, "length", sent_us=0
                )
                request.cached_tokens, request.first_step = computed, number
                requests.append(request)
            request.end_us = end_us - request.monotonic_us
            if tokens > 1 or not is_known:
                request.prompt_tokens, request.output_tokens = computed + tokens, 1
                request.first_token_us = request.end_us
                step.prefill_tokens += tokens
                step.prefill_attention += tokens * (2 * computed + tokens) // 2
            else:
                request.output_tokens += 1
                step.decode_tokens, step.streams = step.decode_tokens + 1, step.streams + 1
                step.decode_context += computed
            continued[computed + tokens, cached].append(request)
        running = continued
        steps.append(step)
    return Log(path.name.partition(".")[0], steps, requests)


def _progress(row):
    return row["all_computed_tokens"], row["all_cached_tokens"]
