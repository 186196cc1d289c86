import random

import msgspec

from vllm_probe.agent import prefixes
from vllm_probe.agent.prefixes import SharedPrefixes
from vllm_probe.formats.request import RequestRow


def described(table, blocks):
    """As in vLLM, a block's hash depends on those before it."""
    row = RequestRow("run", 0, "", 0, 0, 0, 0, 0, 0, "")
    table.describe(row, [hash(tuple(blocks[: n + 1])) for n in range(len(blocks))])
    return row


def in_common(one, other):
    pairs = enumerate(zip(one, other, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(one), len(other)))


def test_a_row_names_the_first_request_with_its_longest_known_start():
    table, draw, earlier = SharedPrefixes(16), random.Random(0), [[]]
    for _ in range(300):
        start = draw.choice(earlier)[: draw.choice((3, 20, 999))]
        blocks = start + [draw.randrange(4) for _ in range(draw.randint(not start, 30))]
        row, lengths = described(table, blocks), [in_common(blocks, each) for each in earlier]
        assert row.number == len(earlier)
        assert row.shared_tokens == 16 * max(lengths)
        assert row.shares_with == (lengths.index(max(lengths)) or None)
        earlier.append(blocks)


def test_the_table_is_bounded_and_keeps_a_start_that_is_in_use(monkeypatch):
    monkeypatch.setattr(prefixes, "_MAX_REQUESTS", 10)
    table = SharedPrefixes(16)
    rows = [described(table, [1, 2, 100 + n, 7]) for n in range(50)]
    assert {(row.shares_with, row.shared_tokens) for row in rows[1:]} == {(1, 32)}
    assert described(table, [1, 2, 149, 7]).shared_tokens == 64
    assert described(table, [1, 2, 101, 7]).shared_tokens == 32


def test_without_a_prefix_cache_a_row_gains_nothing():
    assert "number" not in msgspec.to_builtins(described(SharedPrefixes(16), []))
