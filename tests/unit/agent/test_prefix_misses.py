"""Why prompts missed, against a cache of blocks that evicts the one used longest ago."""

import random
from collections import Counter, OrderedDict
from itertools import accumulate

import pytest

from vllm_probe.agent.prefix_misses import PrefixMisses, Prompt
from vllm_probe.agent.prefixes import SharedPrefixes
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.scheduler import Engine
from vllm_probe.ledger.evidence import LARGER_CACHES

BLOCK = 16


def text(seed, tokens):
    return random.Random(repr(seed)).choices(range(50_000), k=tokens)


def serve(prompts, cache_tokens=100_000, *, caching=True, salt=lambda number: 0, skips=False):
    engine = Engine(
        run="", host="", pid=0, dp_rank=0, id_key="", max_num_seqs=1, max_num_batched_tokens=1,
        kv_blocks=cache_tokens // BLOCK, kv_block_tokens=BLOCK, kv_tokens=cache_tokens,
    )  # fmt: skip
    ended = SharedPrefixes(BLOCK, cache_tokens, LARGER_CACHES)
    misses, cache, counts = PrefixMisses(engine, ended), OrderedDict(), Counter()
    for number, tokens in enumerate(prompts):
        pieces = (tuple(tokens[at : at + BLOCK]) for at in range(0, len(tokens) - BLOCK + 1, BLOCK))
        blocks = list(accumulate(pieces, lambda *pair: hash(pair), initial=salt(number)))[1:]
        blocks *= caching
        hits = next((n for n, each in enumerate(blocks) if skips or each not in cache), len(blocks))
        row = RequestRow("", 0, "", 0, 0, 0, 0, len(tokens), 1, "", cached_tokens=BLOCK * hits)
        counts.update(misses.count(row, Prompt(blocks, tokens, salt(number), skips)))
        counts.update(hit=row.cached_tokens, all=len(tokens))
        ended.describe(row, blocks)
        for block in reversed(blocks):
            cache[block] = cache.pop(block, None)
        while len(cache) > engine.kv_blocks:
            cache.popitem(last=False)
    return {name: count / counts["all"] for name, count in (+counts).items() if name != "all"}


SHARED = text("shared", 2000)


@pytest.mark.parametrize("stamp_tokens", [(5, 5), (3, 60)])
@pytest.mark.parametrize("before", [0, 700])
def test_shared_text_after_a_timestamp_is_counted_as_it_would_hit(stamp_tokens, before):
    draw, start = random.Random(1), text("start", before)
    stamps = [text(n, draw.randint(*stamp_tokens)) for n in range(50)]
    found = serve([start + stamp + SHARED + text(stamp, 40) for stamp in stamps])
    cured = serve([start + SHARED + stamp + text(stamp, 40) for stamp in stamps])
    assert found.get("hit", 0) + found["shifted_tokens"] == pytest.approx(cured["hit"], abs=0.03)
    assert set(cured) == {"hit"}


def test_prompts_that_share_nothing_have_no_reason():
    assert serve([text(n, 2000) for n in range(100)]) == {}


def test_prompts_with_their_own_salts_share_nothing():
    assert serve([text(n, 5) + SHARED for n in range(20)], salt=lambda number: number) == {}


def test_filler_counts_only_if_it_used_to_hit():
    filler = text("words", 7) * 300
    stamped = [text(n, 5) + filler for n in range(20)]
    assert serve(stamped) == {}
    assert serve([filler] * 2 + stamped)["shifted_tokens"] > 0.85


@pytest.mark.parametrize("prefixes", [15, 30, 80])
def test_larger_caches_hit_as_predicted(prefixes):
    draw = random.Random(prefixes)
    prompts = [text(draw.randrange(prefixes), 1000) + text((n,), 100) for n in range(600)]
    found = serve(prompts, 10_000)
    for times, name in LARGER_CACHES.items():
        larger = serve(prompts, times * 10_000)
        assert found["hit"] + found[name] == pytest.approx(larger["hit"], abs=0.04)
    assert found["hit"] + found["evicted_tokens"] == pytest.approx(
        serve(prompts, 10**7)["hit"], abs=0.01
    )
    assert "shifted_tokens" not in found


def test_a_cache_that_is_off_would_hit_as_predicted():
    prompts = [text(n % 3, 2000) + text((n,), 100) for n in range(30)]
    would_hit = serve(prompts, caching=False)["cache_off_tokens"]
    assert would_hit == pytest.approx(serve(prompts)["hit"], abs=0.03)
    assert serve([text(n, 2000) for n in range(30)], caching=False) == {}


def test_a_request_that_may_not_hit_is_no_eviction():
    assert set(serve([SHARED] * 5, skips=True)) == {"cache_skipped_tokens"}
