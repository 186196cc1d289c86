#!/usr/bin/env python3
"""How well `plan` predicts real servers. Each prediction is made before its server has started.

The model only sleeps, for a time that depends on the batch. With --model smollm it computes.
A client measures what happened.
"""

import argparse
import statistics
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts.paced import four, paced_server, send, traffic, witnessed
from tests.serving.server import SMOLLM, Server, probe_json
from vllm_probe.formats.slo import MET_SHARE

FLAGS = ("--max-model-len", 3072, "--max-num-batched-tokens", 2048, "--max-num-seqs", 64)
BLOCKS = "--num-gpu-blocks-override"
FLAGS += ("--block-size", 32, BLOCKS, 4096)
TTFT_MS, TPOT_MS = 1000, 60
SALTS = count()


class Bench:
    def __init__(self, folder, start, load):
        self.folder, self.start, self.load, self.errors, self.holds = folder, start, load, [], []

    @contextmanager
    def server(self, *flags, **variables):
        server = self.start(self.folder / f"server-{next(SALTS)}", *flags, **variables)
        with server:
            server.ready().complete([100] * 40)
            yield server
            server.stop()

    def run(self, server, clients=None, **changes):
        """The replies, and a function that asks `plan` about them."""
        replies, period = send(server, self.load(salt=next(SALTS), **changes), clients)
        return replies, partial(probe_json, "plan", server.folder, *period)

    def judge(self, name, plan, replies):
        if plan["declined"]:
            print(f"{name:34}{plan['declined']}")
            return
        cells = []
        for real, predicted, low, high in zip(
            witnessed(replies), *(four(plan[key]) for key in ("predicted", "low", "high")),
            strict=True,
        ):  # fmt: skip
            self.errors.append(abs(predicted / real - 1))
            self.holds.append(low <= real <= high)
            cells.append(f"{real:8,.0f} {predicted / real - 1:+5.0%}{' !'[not self.holds[-1]]}")
        print(f"{name:34}{''.join(cells)}", flush=True)


def sleeping(bench):
    budget, seqs, blocks = ("--max-num-batched-tokens", 256), ("--max-num-seqs", 8), (BLOCKS, 256)
    smaller, shared = (BLOCKS, 160), {"prompt": 100, "prefixes": (12, 768), "count": 120}
    with bench.server(*FLAGS) as server:
        _, plan = bench.run(server)
        _, waiting = bench.run(server, clients=16, count=112)
        planned = {flags: plan(*flags) for flags in (budget, seqs, blocks)}
        waiting, faster = waiting(*seqs), plan("--rate", 1.5)
        halved = plan("--rate", 2.5, "--replicas", 2)
        bench.judge("1.5 times the rate", faster, bench.run(server, per_s=7.5)[0])
        # The replicas do not affect each other, so one server plays both in turn.
        shares = (bench.load(salt=next(SALTS), per_s=12.5)[n::2] for n in (0, 1))
        replies = [reply for share in shares for reply in send(server, share)[0]]
        bench.judge("2.5 times the rate on 2 replicas", halved, replies)
    with bench.server(*FLAGS, *budget) as server:
        bench.judge("a smaller budget", planned[budget], bench.run(server)[0])
    with bench.server(*FLAGS, *seqs) as server:
        bench.judge("fewer sequences", planned[seqs], bench.run(server)[0])
        bench.judge(
            "waiting clients, fewer sequences", waiting, bench.run(server, 16, count=112)[0]
        )
    with bench.server(*FLAGS, *blocks) as server:
        bench.judge("a smaller KV cache", planned[blocks], bench.run(server)[0])
        _, plan = bench.run(server, **shared)
        planned = {flags: plan(*flags) for flags in (smaller, (BLOCKS, 1024))}
    for flags, size in zip(planned, ("smaller", "larger"), strict=True):
        with bench.server(*FLAGS, *flags) as server:
            replies, _ = bench.run(server, **shared)
            bench.judge(f"shared prefixes, a {size} cache", planned[flags], replies)


def capacity(bench, server, plan):
    """Other traffic of the same kind, at rates around the predicted one."""
    found, shares = plan("--slo", f"ttft:{TTFT_MS},tpot:{TPOT_MS}")["capacity"], {}
    for times in (0.8, 1.2):
        per_s = times * found["sustainable_per_s"]
        replies, _ = bench.run(server, count=400, per_s=per_s, seed=1)
        shares[per_s] = statistics.fmean(
            r.first_token_ms <= TTFT_MS and statistics.fmean(r.gaps_ms) <= TPOT_MS for r in replies
        )
    met = ", ".join(f"{share:.1%} at {per_s:.1f}" for per_s, share in shares.items())
    predicted = "{sustainable_per_s:.1f} ({low_per_s:.1f} to {high_per_s:.1f})".format(**found)
    print(f"For {MET_SHARE:.0%} within the targets: predicted {predicted} a second. Met: {met}")
    predicted = plan()["capacity"]["sustainable_per_s"]
    replies, _ = bench.run(server, count=300, per_s=100)
    begun_s = sorted(reply.sent_unix_s + reply.first_token_ms / 1000 for reply in replies)
    measured = (len(begun_s) - 101) / (begun_s[-1] - begun_s[100])
    print(f"With no targets: predicted {predicted:.1f} a second, and it finished {measured:.1f}")


def smollm_server(folder, *flags):
    return Server("0.32", folder, SMOLLM, *flags)


def computing(bench):
    flags = ("--max-model-len", 1024, "--max-num-batched-tokens", 1024, "--max-num-seqs", 16)
    changes = {
        "a smaller budget": ("--max-num-batched-tokens", 64),
        "fewer sequences": ("--max-num-seqs", 2),
    }
    with bench.server(*flags) as server:
        _, plan = bench.run(server)
        planned, faster = {name: plan(*own) for name, own in changes.items()}, plan("--rate", 1.5)
        bench.judge("1.5 times the rate", faster, bench.run(server, per_s=1.05)[0])
    for name, own in changes.items():
        with bench.server(*flags, *own) as server:
            bench.judge(name, planned[name], bench.run(server)[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=("sleeping", "smollm"), default="sleeping")
    parser.add_argument("--capacity", action="store_true", help="Check that, and no what-if.")
    parser.add_argument("--keep", type=Path, help="Leave the servers' folders here.")
    options = parser.parse_args()
    print("A what-if shows the client's ms and the error, with ! where the range missed, for the")
    print("first token's p50 and p99, and the mean and p99 between tokens.")
    with tempfile.TemporaryDirectory() as directory:
        folder = options.keep or Path(directory)
        if options.model == "sleeping":
            bench = Bench(folder, paced_server, partial(traffic, count=150, per_s=5))
            if options.capacity:
                with bench.server(*FLAGS) as server:
                    capacity(bench, server, bench.run(server, count=300)[1])
                return
            sleeping(bench)
        else:
            load = partial(traffic, count=36, per_s=0.7, prompt=60, output=14)
            computing(bench := Bench(folder, smollm_server, load))
    median, holds = statistics.median(bench.errors), statistics.fmean(bench.holds)
    print(f"Median error: {median:.1%}. Inside the range: {holds:.0%}.")


if __name__ == "__main__":
    main()
