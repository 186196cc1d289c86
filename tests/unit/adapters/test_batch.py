"""Cases that a short run on a real server does not produce."""

from types import SimpleNamespace

import pytest

from tests.rig import ProbedWorker
from vllm_probe.adapters import v0
from vllm_probe.adapters.batch import describe, particulars
from vllm_probe.timing.clocks import HostClock
from vllm_probe.timing.ring import Batch


def output(new=(), cached=(), drafts=0):
    """A new request is (tokens, context); a cached one also has its count of output tokens."""
    rows = {f"request-{index}": row for index, row in enumerate([*new, *cached])}
    names = list(rows)
    return SimpleNamespace(
        total_num_scheduled_tokens=sum(row[0] for row in rows.values()),
        num_scheduled_tokens={name: row[0] for name, row in rows.items()},
        scheduled_new_reqs=[
            SimpleNamespace(req_id=name, num_computed_tokens=rows[name][1])
            for name in names[: len(new)]
        ],
        scheduled_cached_reqs=SimpleNamespace(
            req_ids=names[len(new) :],
            num_computed_tokens=[row[1] for row in cached],
            num_output_tokens=[row[2] for row in cached],
        ),
        scheduled_spec_decode_tokens=dict.fromkeys(names, [0] * drafts) if drafts else {},
    )


def batch(*counts):
    """Its fields in order, without the engine's number."""
    return Batch(*counts[:5], -1, *counts[5:])


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        pytest.param(output(), None, id="no tokens"),
        pytest.param(
            output(new=[(1, 64)]), batch("prefill", 1, 1, 0, 64, 0, 64), id="prefix cache hit"
        ),
        pytest.param(
            output(cached=[(1, 32, 0), (1, 9, 4)]),
            batch("mixed", 2, 1, 1, 32, 9, 32),
            id="last chunk of 1",
        ),
        pytest.param(
            output(cached=[(4, 20, 5)], drafts=3), batch("decode", 1, 0, 4, 20, 20, 0), id="drafts"
        ),
        pytest.param(
            output(cached=[(16, 32, 40)]),
            batch("prefill", 1, 16, 0, 32, 0, 16 * 40),
            id="preempted",
        ),
    ],
)
def test_tokens_are_classed_by_what_they_are_for(step, expected):
    assert describe(step) == expected


def test_a_record_has_the_sums_of_its_batch(tmp_path):
    with ProbedWorker(HostClock(), tmp_path) as worker:
        for worker.output in (output(cached=[(1, 9, 4)] * 2), output(new=[(8192, 1_000_000)])):
            worker.step(bool)
        facts = [record["metadata"] for record in worker.records()]
    sums = [(each["decode_context"], each.get("prefill_attention")) for each in facts]
    assert sums == [(18, None), (0, 8192 * 1_004_096)]


@pytest.mark.parametrize(
    ("query_lens", "expected"),
    [
        pytest.param([4, 1], batch("mixed", 2, 4, 1, 20, 20, 4 * 8), id="driver"),
        pytest.param(None, Batch("mixed", 2, 4, 1, 20), id="a rank that cannot see the chunk"),
    ],
)
def test_a_v0_batch_has_sums_only_where_its_chunks_are_known(query_lens, expected):
    attention = SimpleNamespace(num_prefills=1, num_prefill_tokens=4, seq_lens=[10, 21, 1])
    model_input = SimpleNamespace(attn_metadata=attention, query_lens=query_lens)
    assert v0._describe(((model_input,), {})) == expected


def runner_with(structured_outputs):
    options = SimpleNamespace(structured_outputs=structured_outputs)
    return SimpleNamespace(requests={"request-0": SimpleNamespace(sampling_params=options)})


@pytest.mark.parametrize(
    ("fields", "runner", "expected"),
    [
        pytest.param({"has_structured_output_requests": True}, None, True, id="from 0.14"),
        pytest.param({"structured_output_request_ids": {"request-0": 0}}, None, True, id="0.10"),
        pytest.param({"structured_output_request_ids": {}}, None, False, id="0.10, none"),
        pytest.param({}, runner_with("a grammar"), True, id="0.11 to 0.13"),
        pytest.param({}, runner_with(None), False, id="0.11 to 0.13, none"),
        pytest.param({}, SimpleNamespace(), None, id="not known"),
    ],
)
def test_a_bundle_knows_of_structured_output_or_leaves_it_out(fields, runner, expected):
    step = output(cached=[(1, 9, 4)])
    vars(step).update(fields, scheduled_encoder_inputs={})
    assert particulars(step, runner)["features"].get("structured_output") is expected
