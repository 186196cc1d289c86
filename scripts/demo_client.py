"""A streaming client that times tokens as `vllm bench serve` does. The demo and the tests use it.

A gap is the time between two streamed chunks of one response.
"""

import json
import random
import statistics
import time
import urllib.request
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise

# No proxy from the environment: the server is on loopback.
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# Every model that is served here has these.
TOKEN_IDS = range(100, 500)


@dataclass(frozen=True)
class Request:
    prompt: str | list[int]
    output_tokens: int
    # The user waits this long before sending it.
    pause_s: float = 0
    # The user hangs up after this many chunks.
    leave_after: int | None = None
    # More of the request's body, such as `top_p`.
    options: dict[str, object] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    id: str
    x_request_id: str
    sent_unix_s: float
    first_token_ms: float
    gaps_ms: list[float]
    # As the server counted them. A user who hangs up is not told.
    prompt_tokens: int | None
    output_tokens: int | None

    @property
    def total_ms(self) -> float:
        return self.first_token_ms + sum(self.gaps_ms)


@dataclass(frozen=True)
class Client:
    url: str
    model: str
    api_key: str = "none"

    def stream(self, request: Request) -> Reply:
        time.sleep(request.pause_s)
        body = {"model": self.model, "prompt": request.prompt, "max_tokens": request.output_tokens}
        body |= {"temperature": 0, "ignore_eos": True, **request.options}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        own_id = uuid.uuid4().hex[:12]
        headers = {"Content-Type": "application/json", "X-Request-Id": own_id}
        headers |= {"Authorization": f"Bearer {self.api_key}", **request.headers}
        post = urllib.request.Request(
            f"{self.url}/v1/completions", json.dumps(body).encode(), headers
        )
        sent_unix_s, moments_s = time.time(), [time.perf_counter()]
        with OPENER.open(post, timeout=600) as response:
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise RuntimeError(f"The server ended a stream: {chunk['error']}")
                if chunk["choices"]:
                    moments_s.append(time.perf_counter())
                if len(moments_s) - 1 == request.leave_after:
                    break
        first_ms, *gaps_ms = [(end - start) * 1000 for start, end in pairwise(moments_s)]
        usage = chunk.get("usage") or {}
        counts = usage.get("prompt_tokens"), usage.get("completion_tokens")
        return Reply(chunk["id"], own_id, sent_unix_s, first_ms, gaps_ms, *counts)

    def run(self, users: Sequence[Sequence[Request]]) -> list[Reply]:
        """All users start together, and each sends its requests one after another."""
        with ThreadPoolExecutor(len(users)) as pool:
            replies = pool.map(lambda requests: [self.stream(each) for each in requests], users)
            return [reply for own in replies for reply in own]


def user(
    seed: object, requests: int, prompt_tokens: int, output_tokens: int, pause_s: float = 0
) -> list[Request]:
    """Its prompts are random tokens, so that none is found in the prefix cache."""
    draw = random.Random(repr(seed))
    prompts = [draw.choices(TOKEN_IDS, k=prompt_tokens) for _ in range(requests)]
    return [Request(prompt, output_tokens, pause_s) for prompt in prompts]


def latency(replies: Sequence[Reply]) -> dict[str, dict[str, float]]:
    """Under the keys that `vllm-probe summary --json` has for the same figures."""

    def figures(values_ms: list[float]) -> dict[str, float]:
        percentiles = statistics.quantiles(values_ms, n=100, method="inclusive")
        return {"p50_ms": percentiles[49], "p99_ms": percentiles[98], "max_ms": max(values_ms)}

    return {
        "inter_token": figures([gap for reply in replies for gap in reply.gaps_ms]),
        "first_token": figures([reply.first_token_ms for reply in replies]),
    }
