"""What a worker makes of its sampling half. On a GPU's runner that half has the output head too."""

import pytest

from vllm_probe.agent.step_extras import StepExtras
from vllm_probe.formats.options import GRAMMAR, PROMPT_LOGPROBS, TOP_P
from vllm_probe.formats.record import SCHEMA, Metadata, Record, Region

HEAD_MS, PLAIN_MS = 2.0, 0.1


def forward(
    extras, options=0, own_ms=PLAIN_MS, *, detail=False, gap_us=50, largest=0, tokens=8, drafts=0
):
    phase = "decode" if tokens else "dummy"
    facts = Metadata("", "", 0, 0, 0, 0, 0, phase, "cuda", detail, requests=tokens)
    facts.decode_tokens, facts.sample_gap_us = tokens + drafts, gap_us
    regions = {"step.execute": Region(1, 30), "step.sample": Region(1, HEAD_MS + own_ms)}
    if detail:
        regions["step.sample"].self_ms, regions["model.logits"] = own_ms, Region(1, HEAD_MS)
    record = Record(SCHEMA, 1, 0, 0, facts, regions, 0, 0, [], None, None)
    extras.describe(facts, record, options, largest)
    return facts


@pytest.mark.parametrize(("seen_with", "added_us"), [(0, 900), (TOP_P, 1000)])
def test_the_head_is_never_put_down_to_the_options(seen_with, added_us):
    extras = StepExtras()
    for _ in range(16):
        forward(extras, seen_with, 1.0 if seen_with else PLAIN_MS, detail=True)
    assert forward(extras, TOP_P, 1.0).sampling_us == pytest.approx(added_us, abs=2)
    assert forward(extras).sampling_us is None


def test_sampling_among_drafts_is_not_plain():
    extras = StepExtras()
    for _ in range(16):
        forward(extras, 0, 3.0, detail=True, drafts=24)
    assert forward(extras, 0, 3.0, drafts=24).sampling_us == pytest.approx(3000, abs=2)


def test_without_detail_forwards_only_prompt_logprobs_are_estimated():
    assert forward(StepExtras(), TOP_P, 1.0).sampling_us is None
    assert forward(StepExtras(), PROMPT_LOGPROBS, 500).sampling_us == pytest.approx(500e3, rel=0.01)


def test_masks_cost_the_wait_beyond_the_usual():
    extras = StepExtras()
    for _ in range(16):
        forward(extras, detail=True)
    facts = forward(extras, GRAMMAR, gap_us=2050)
    assert (facts.masks_us, facts.sampling_us) == (pytest.approx(2000, abs=2), None)


def test_only_a_far_larger_peer_is_noted_and_an_idle_engines_wait_goes_to_its_next_step():
    extras = StepExtras()
    assert forward(extras, largest=16).peer_tokens is None
    assert forward(extras, largest=2000).peer_tokens == 2000
    forward(extras, largest=2000, tokens=0)
    assert [forward(extras, largest=8).peer_wait_us for _ in range(2)] == [30_000, None]
