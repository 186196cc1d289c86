"""What timing a step's outputs costs the API server's event loop, by the size of the batch.

The engine's client is a stand-in that always has outputs ready, and they are never late.
"""

import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.rig import ProbedWorker
from vllm_probe.adapters import outputs, table
from vllm_probe.timing.clocks import HostClock

STEPS, ROUNDS = 2000, 50


async def step_us(take, requests: int) -> float:
    client = SimpleNamespace(batch=[None] * requests)
    began_s = time.thread_time()
    for _ in range(STEPS):
        await take(client)
        await asyncio.sleep(0)
    return (time.thread_time() - began_s) / STEPS * 1e6


async def take_outputs(client):
    return SimpleNamespace(engine_index=0, timestamp=time.monotonic(), outputs=client.batch)


async def main() -> None:
    timed = dict(outputs.WRAPPERS)[table.TAKE_OUTPUTS](take_outputs)
    added_us: dict[int, list[float]] = {1: [], 256: []}
    for _ in range(ROUNDS):
        for requests, own in added_us.items():
            own.append(await step_us(timed, requests) - await step_us(take_outputs, requests))
    one, many = map(statistics.median, added_us.values())
    print(f"A step adds {one:.1f} µs with 1 request, and {many / one:.2f} times that with 256.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, ProbedWorker(HostClock(), directory):
        asyncio.run(main())
