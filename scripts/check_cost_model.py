"""Fits the cost model on the first half of each log of GPU steps, and predicts the second half.

    python scripts/check_cost_model.py LOG.jsonl[.xz]...

The logs are those of github.com/KevinCheung2259/vllm, branch exp-v0.9.1, under
exp/profiling_result_*: a JSON line for each step, with each request's chunk and context.
"""

import json
import lzma
import sys
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from vllm_probe.ledger.cost import CostModel, RunningCosts, Work


def steps_of(path):
    """Each batch, with the ms until the next, unless the engine may have idled in between."""
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as file:
        rows = [json.loads(line) for line in file]
    for row, following in pairwise(rows):
        chunks = list(zip(row["chunk_sizes"], row["all_computed_tokens"], strict=True))
        pairs = zip(following["all_computed_tokens"], following["all_cached_tokens"], strict=True)
        if chunks and any(computed > cached for computed, cached in pairs):
            decoding = [context for tokens, context in chunks if tokens == 1]
            prefills = [(tokens, context) for tokens, context in chunks if tokens > 1]
            attention = sum(tokens * (context + tokens / 2) for tokens, context in prefills)
            work = Work(len(decoding), sum(decoding), sum(n for n, _ in prefills), attention)
            yield work, 1000 * (following["timestamp"] - row["timestamp"])


def error(model, steps):
    return fmean(abs(model.expected(work) / ms - 1) for work, ms in steps)


def main():
    print(f"{'log':28}{'steps':>7}{'held out':>10}{'running':>9}  a decode step's estimate, in ms")
    for path in map(Path, sys.argv[1:]):
        steps = list(steps_of(path))
        fitted, held_out = steps[: len(steps) // 2], steps[len(steps) // 2 :]
        model, running = CostModel.fit((*step, 1) for step in fitted), RunningCosts()
        for step in fitted:
            running.learn(*step)
        decoding = sorted((work for work, _ in steps if not work.prefill_tokens), key=sum)
        parts = model.estimate(decoding[len(decoding) // 2]) if decoding else None
        estimate = parts and ", ".join(f"{k} {ms:.1f}" for k, ms in parts._asdict().items())
        errors = f"{error(model, held_out):>10.1%}{error(running.model, held_out):>9.1%}"
        print(f"{path.name.partition('.')[0]:28}{len(steps):>7}{errors}  {estimate or 'none'}")


if __name__ == "__main__":
    main()
