"""The change that each cause advises, from totals alone."""

import itertools
import re

import pytest

from scripts import write_causes
from vllm_probe.causes import CAUSES, describe, diagnose
from vllm_probe.causes.flags import Flags
from vllm_probe.formats.host import HostSample
from vllm_probe.formats.releases import FLAGS, names_in, release_has
from vllm_probe.formats.totals import Totals, Wait
from vllm_probe.ledger import parts
from vllm_probe.ledger.step import of_host_sample

CPU = {"worker_cls": "vllm.v1.worker.cpu_worker.CPUWorker"}
H100 = {"max_num_seqs": 1024, "max_num_batched_tokens": 8192, "vllm_version": "0.35.0"}
FULL = {"running": 2, "waiting": 6, "kv_usage": 0.98}
SEQS, BUDGET = parts.queued_for("max_num_seqs"), parts.queued_for("token_budget")


def totals_of(**states):
    """Each part costs half of what the one before did."""
    totals = Totals()
    totals[parts.DECODE].add(100e6)
    for number, (part, state) in enumerate(states.items()):
        totals[part].add(100e6 / 2**number, **state)
    return totals


def advised(part, state, flags):
    (finding,) = diagnose(totals_of(**{part: state}), Flags.of(flags))
    assert all(change.price in finding.advice for change in finding.changes)
    return {change.flag: change.value for change in finding.changes}


@pytest.mark.parametrize(
    ("state", "flags", "expected"),
    [
        ({"tokens": 8000}, H100, {"--max-num-batched-tokens": 1024}),
        # Below --max-num-seqs, only this flag caps the whole step.
        ({"tokens": 2000}, H100, {"--max-num-scheduled-tokens": 512}),
        (
            {"tokens": 2000},
            H100 | {"vllm_version": "0.19.1"},
            {"--long-prefill-token-threshold": 512},
        ),
        ({"tokens": 2000}, H100 | {"vllm_version": "0.6.3"}, {"--max-num-batched-tokens": 1024}),
        ({"tokens": 500}, H100, {}),
        ({"tokens": 500}, CPU | {"max_num_seqs": 8}, {"--max-num-batched-tokens": 64}),
        # Any prefill wakes most of an MoE's experts.
        ({"tokens": 8000, "floor_tokens": 3000}, H100, {"--max-num-batched-tokens": 4096}),
        ({"tokens": 4096, "floor_tokens": 3000}, H100, {}),
        (
            {"tokens": 8000},
            H100 | {"mamba_cache_mode": "align", "kv_block_tokens": 2096},
            {"--max-num-batched-tokens": 4096},
        ),
    ],
)
def test_a_prefill_is_cut_only_as_far_as_that_shortens_a_step(state, flags, expected):
    assert advised(parts.OTHERS_PREFILL, state, flags) == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"kv_cache_memory_bytes": 60 * 10**9}, {"--kv-cache-memory-bytes": False}),
        ({"num_gpu_blocks_override": 12}, {"--num-gpu-blocks-override": False}),
        (CPU | {"num_gpu_blocks_override": 12}, {"--num-gpu-blocks-override": 48}),
        (
            {"gpu_memory_utilization": 0.5, "vllm_version": "0.32.0"},
            {"--gpu-memory-utilization": 0.95},
        ),
        (
            {"gpu_memory_utilization": 0.5, "vllm_version": "0.35.0"},
            {"--gpu-memory-utilization": False},
        ),
        ({"gpu_name": "NVIDIA A100-SXM4-80GB"}, {"--kv-cache-dtype": "fp8"}),
        ({"gpu_name": "Tesla T4", "model.kv_heads": 8}, {"--tensor-parallel-size": 2}),
        ({"gpu_name": "Tesla V100-SXM2-32GB"}, {}),
        ({"cache_dtype": "fp8", "tensor_parallel_size": 8, "model.kv_heads": 8}, {}),
        (
            {"cache_dtype": "fp8", "tensor_parallel_size": 8, "model.kv_heads": 1},
            {"--decode-context-parallel-size": 8},
        ),
    ],
)
def test_the_kv_cache_is_enlarged_in_a_way_that_can_start(flags, expected):
    assert advised(parts.KV_CACHE, FULL, flags) == expected


@pytest.mark.parametrize(
    ("state", "flags", "expected"),
    [
        (
            {"running": 8, "waiting": 32, "kv_usage": 0.3},
            {"max_num_seqs": 8},
            {"--max-num-seqs": 24},
        ),
        (
            {"running": 8, "waiting": 32, "kv_usage": 0.95},
            {"max_num_seqs": 8},
            {"--kv-cache-dtype": "fp8"},
        ),
        (
            {"running": 256, "waiting": 900, "kv_usage": 0.1},
            {"max_num_seqs": 256},
            {"--max-num-seqs": 512},
        ),
        (
            {"running": 4, "waiting": 30, "kv_usage": 0.01},
            {"max_num_seqs": 16, "max_num_active_seqs": 4},
            {"--max-num-active-seqs": 16},
        ),
    ],
)
def test_a_batch_is_enlarged_as_far_as_the_cache_and_the_graphs_allow(state, flags, expected):
    assert advised(SEQS, state, flags) == expected


def test_the_price_of_batches_beyond_the_graphs_is_said():
    (finding,) = diagnose(totals_of(**{SEQS: {"running": 1024, "waiting": 500}}), Flags.of(H100))
    assert "CUDA graphs" in finding.changes[0].price


def test_one_flag_is_never_advised_in_two_directions():
    totals = totals_of(**{parts.OTHERS_PREFILL: {"tokens": 8000}, BUDGET: FULL})
    prefill, queue = diagnose(totals, Flags.of(H100))
    assert [change.value for change in prefill.changes] == [1024]
    assert (queue.kind, queue.changes) == ("queueing", ())


def test_a_small_wait_for_a_cpu_does_not_hide_a_larger_cause():
    totals = totals_of(**{parts.API_INPUT: {}, parts.BUSY_HOST: {}})
    assert [each.kind for each in diagnose(totals, Flags())] == ["api_server", "host_contention"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"renderer_num_workers": 1}, {"--renderer-num-workers": 8}),
        ({"renderer_num_workers": 4, "is_multimodal_model": True}, {"--api-server-count": 2}),
        ({"vllm_version": "0.11.2", "api_server_count": 2}, {"--api-server-count": 4}),
        # What is left is the huge prompts' own time, which another restart would not shorten.
        ({"renderer_num_workers": 8}, {}),
    ],
)
def test_a_wait_for_the_tokenizer_gets_more_threads_or_servers(flags, expected):
    assert advised(parts.API_INPUT, {}, flags) == expected


def test_a_held_loop_is_one_finding_with_the_waits_that_it_caused():
    totals = totals_of(**{parts.API_OUTPUT: {}})
    totals.held_loop.note(Wait(0, 4e6, where="app.py:1"))
    (finding,) = diagnose(totals, Flags())
    assert finding.kind == "api_server"
    assert "app.py:1" in finding.text


@pytest.mark.parametrize("version", ["0.6.3", "0.10.2", "0.11.2", "0.19.1", "0.32.0", "0.35.0"])
def test_every_flag_that_is_named_is_one_that_the_release_has(version):
    """scripts/check_vllm.py holds the table of flags against each release's own source."""
    values = [*vars(parts).values(), *parts.BLOCKED.values(), *parts.MISSED_PREFIXES.values()]
    named = [part for part in values if isinstance(part, str) and re.fullmatch(r"\w+/\w+", part)]
    # That release's engine is not seen, so it has none of the causes that need a hook there.
    if version == "0.6.3":
        named = [p for p in named if not getattr(CAUSES.get(parts.cause_of(p)), "needs_hook", 0)]
        named.remove(parts.BLOCKED["bulk"])
    settings = [
        *(H100, CPU, {"num_gpu_blocks_override": 9}, {"gpu_memory_utilization": 0.5}),
        *({"lora.max_loras": 1}, {"is_multimodal_model": True}, {"enable_chunked_prefill": False}),
        {"cache_dtype": "fp8", "tensor_parallel_size": 8, "model.kv_heads": 1},
        {"cache_dtype": "fp8", "model.kv_heads": 8},
    ]
    seen = set()
    for part, flags in itertools.product([*named, SEQS, BUDGET, parts.queued_for(None)], settings):
        if cause := CAUSES.get(parts.cause_of(part)):
            totals = totals_of(**{part: FULL | {"tokens": 2000, "adapters": 6}})
            finding = describe(cause, totals, Flags.of(flags, {"vllm_version": version}))
            seen |= {*names_in(finding.advice), *(change.flag for change in finding.changes)}
    assert {"--max-num-seqs", "--kv-cache-dtype"} < seen <= set(FLAGS)
    assert [name for name in seen if not release_has(version, name)] == []


def test_the_alerts_and_the_manual_are_those_of_the_causes():
    stale = [path.name for path, text in write_causes.written() if path.read_text() != text]
    assert not stale, "Run scripts/write_causes.py."


@pytest.mark.parametrize(
    ("part", "flags", "expected"),
    [
        ("lora/slots", {"max_loras": 1, "max_cpu_loras": 1}, {"--max-loras": 6}),
        (
            "lora/slots",
            {"max_loras": 1, "max_cpu_loras": 4},
            {"--max-loras": 6, "--max-cpu-loras": 6},
        ),
        ("lora/copy", {"max_loras": 2, "max_cpu_loras": 8}, {"--max-loras": 6}),
        ("lora/read", {"max_loras": 2, "max_cpu_loras": 2}, {"--max-cpu-loras": 6}),
        ("lora/read", {"max_loras": 2, "max_cpu_loras": 8}, {}),
    ],
)
def test_adapters_get_as_many_places_as_are_asked_for(part, flags, expected):
    assert advised(part, {"adapters": 6}, {f"lora.{k}": v for k, v in flags.items()}) == expected


@pytest.mark.parametrize(
    ("asked", "defaults", "expected"),
    [(100, ["top_p"], ["--generation-config"]), (30, ["top_p"], []), (100, ["top_k"], [])],
)
def test_the_models_generation_config_is_blamed_only_if_it_can_be_the_reason(
    asked, defaults, expected
):
    totals = totals_of(**{parts.SAMPLING: {"top_p": 1}})
    totals.counts = {"requests": 100, "top_p": asked}
    (finding,) = diagnose(totals, Flags.of({"sampling_defaults": defaults}))
    assert [change.flag for change in finding.changes] == expected


@pytest.mark.parametrize(
    ("twice", "four_times", "expected"),
    [
        (60, 70, ("--num-gpu-blocks-override", 200)),
        (10, 70, ("--num-gpu-blocks-override", 400)),
        (5, 10, None),
    ],
)
def test_a_larger_cache_is_advised_only_if_it_would_hit(twice, four_times, expected):
    totals = totals_of(**{"prefix_cache/evicted": {}})
    totals.counts = {"prompt_tokens": 100, "evicted_tokens": 80}
    totals.counts |= {"twice_cache_tokens": twice, "four_times_cache_tokens": four_times}
    (finding,) = diagnose(totals, Flags.of(CPU, {"num_gpu_blocks_override": 100}))
    assert next(((each.flag, each.value) for each in finding.changes), None) == expected


@pytest.mark.parametrize(
    ("other_threads_us", "threads", "expected"),
    [(900_000, 64, {"OMP_NUM_THREADS": 2}), (50_000, 64, {}), (900_000, 4, {})],
)
def test_thread_pools_are_blamed_only_if_they_used_up_the_limit(
    other_threads_us, threads, expected
):
    sample = HostSample("", "", 0, "worker", 0, 0, 0, 10**6, cpu_us=200_000, cpu_wait_us=700_000)
    sample.throttled_us, sample.other_threads_us = 5_000_000, other_threads_us
    (wait,) = of_host_sample(sample, 0)
    assert advised(wait.part, {}, {"torch_threads": threads, "cpu_limit": 4}) == expected
