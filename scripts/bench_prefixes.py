#!/usr/bin/env python3
"""The memory and the time that it takes to follow a million distinct prompts' prefixes."""

import sys
import time
from pathlib import Path

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from vllm_probe.agent.prefix_misses import PrefixMisses, Prompt
from vllm_probe.agent.prefixes import SharedPrefixes
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.scheduler import Engine
from vllm_probe.ledger.evidence import LARGER_CACHES

PROMPTS, TOKENS, BLOCK, CACHE_TOKENS = 1_000_000, 1024, 16, 2_000_000


def main():
    engine = Engine(
        run="", host="", pid=0, dp_rank=0, id_key="", max_num_seqs=1, max_num_batched_tokens=1,
        kv_blocks=CACHE_TOKENS // BLOCK, kv_block_tokens=BLOCK, kv_tokens=CACHE_TOKENS,
    )  # fmt: skip
    ended = SharedPrefixes(BLOCK, CACHE_TOKENS, LARGER_CACHES)
    misses, draw, process = PrefixMisses(engine, ended), np.random.default_rng(0), psutil.Process()
    before, grown_mb, spent_s = process.memory_info().rss, {}, 0
    for number in range(1, 1 + PROMPTS):
        tokens = draw.integers(100_000, size=TOKENS).tolist()
        blocks = draw.integers(2**60, size=TOKENS // BLOCK).tolist()
        row = RequestRow("", 0, "", 0, 0, 0, 0, TOKENS, 1, "")
        began_s = time.perf_counter()
        misses.count(row, Prompt(blocks, tokens, 0, False))
        ended.describe(row, blocks)
        spent_s += time.perf_counter() - began_s
        if number in (PROMPTS // 5, PROMPTS):
            grown_mb[number] = (process.memory_info().rss - before) / 1e6
    early_mb, late_mb = grown_mb.values()
    print(
        f"{late_mb:.1f} MB after {PROMPTS:,} prompts, {late_mb / early_mb:.2f} times that after "
        f"{PROMPTS // 5:,}; {1e6 * spent_s / PROMPTS:.0f} us a prompt of {TOKENS:,} tokens"
    )


if __name__ == "__main__":
    main()
