"""The oldest V1 releases, and the last in which Ray's compiled graph is the default."""

import os
import signal

import pytest

from tests.serving import checks, engine_checks
from tests.serving.server import SMOLLM, Server, probe_json

pytestmark = pytest.mark.extended
releases = pytest.mark.parametrize("version", ["0.10.2", "0.11.2", "0.19.1"])


def assert_preemptions_are_found(server):
    prompts = [[token] * 100 for token in range(100, 106)]
    server.new_records(lambda: server.complete_all(prompts, [100] * 6))
    assert server.metric("vllm:num_preemptions_total") > 0
    assert "preemption" in engine_checks.problems(probe_json("summary", server.directory))


def small_cache(version):
    block = 16 if version == "0.10.2" else 32
    return "--block-size", block, "--num-gpu-blocks-override", 768 // block


@releases
def test_two_ranks_count_every_token_and_report_a_death(version, tmp_path):
    flags = ("-tp", 2, *checks.STEPS_OF_64, *small_cache(version))
    with Server(version, tmp_path, "dense", *flags) as server:
        responses, records = checks.token_traffic(server.ready())
        checks.assert_token_counts(server, records)
        regions = checks.layer_counts(4, tp=2)
        if version == "0.10.2":
            del regions["step.sample"]
        checks.assert_regions(records, regions)
        assert ("Timed: step.execute, step.sample" in server.log) == ("step.sample" in regions)
        engine_checks.assert_requests_are_those_answered(server.folder, responses)
        assert engine_checks.why(server.directory, responses[3]["id"])["parts_ms"]["decode"] > 0
        if version != "0.10.2":
            assert_preemptions_are_found(server)
        engine_checks.assert_counts_are_vllms(server)
        checks.assert_no_faults(server)
        os.kill(server.pid_of(tp_rank=1), signal.SIGKILL)
        server.process.wait(120)
    assert [(b["process"]["tp_rank"], b["exit_signal"]) for b in server.bundles()] == [(1, 9)]


def test_preemption_on_the_oldest_release(tmp_path):
    # With or without the probe, its CPU attention segfaults if a preempted request's output is
    # computed again in a chunk of its own. These flags keep it in one chunk with the prompt.
    whole = ("--max-num-batched-tokens", 2048, "--no-enable-prefix-caching")
    with Server("0.10.2", tmp_path, "dense", *whole, *small_cache("0.10.2")) as server:
        assert_preemptions_are_found(server.ready())
        engine_checks.assert_counts_are_vllms(server)
        checks.assert_no_faults(server)


@releases
def test_greedy_output_is_unchanged_and_a_stop_is_no_failure(version, tmp_path):
    answers = []
    for on in (0, 1):
        with Server(version, tmp_path / str(on), SMOLLM, BI100_PROFILE=on) as server:
            server.ready()
            prompts = ("Once upon a time", "The capital of France is")
            answers.append([server.complete(p, 24, logprobs=1)["choices"] for p in prompts])
            server.stop()
    assert answers[0] == answers[1]
    assert "Paris" in answers[1][1][0]["text"]
    assert checks.total(server.records(), "decode_tokens") == 2 * 23
    assert (probe_json("explain", server.directory)["status"], server.bundles()) == ("stopped", [])
