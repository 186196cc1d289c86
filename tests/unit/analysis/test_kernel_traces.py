"""`summary` and `compare` on made-up traces of torch's profiler."""

import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.unit.analysis import kernels
from tests.unit.analysis.kernels import LAYERS, MLP, Trace, annotation, decoding, forward
from tests.unit.analysis.workload import command, serve, summary, write_launch
from vllm_probe.analysis.read import blocks, torch_trace, trace_events
from vllm_probe.analysis.traces.position import regions_of
from vllm_probe.analysis.traces.rules import Kind, kind_of
from vllm_probe.analysis.traces.steps import steps_of

DECODE = annotation(decode=8)


def region_us(result):
    """Over all steps."""
    found = {}
    for row in result["regions"]:
        us = 1000 * row["self_ms"] * result["phases"][row["phase"]]["count"]
        found[row["region"]] = found.get(row["region"], 0) + us
    return {region: pytest.approx(us) for region, us in found.items() if us}


def counts(result):
    return {phase: row["count"] for phase, row in result["phases"].items()}


def error(*arguments):
    result = command(*arguments, status=2)
    assert result.stdout == ""
    return result.stderr


@pytest.mark.parametrize("layer", LAYERS)
def test_every_kernel_gets_its_true_region(layer):
    step = forward(LAYERS[layer])
    regions = regions_of(tuple(kind_of(name) for name, _ in step))
    assert [(name, region) for (name, _), region in zip(step, regions, strict=True)] == step


def test_the_wait_for_a_collective_is_that_collectives():
    wait = "_c10d_functional::wait_tensor"
    names = "_c10d_functional::all_reduce_", "aten::empty", wait, "c10d::_allgather_base_", wait
    regions = regions_of(tuple(map(kind_of, names)))
    assert (regions[2], regions[4]) == ("tp.all_reduce", "comm.other")


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(Kind), max_size=30))
def test_any_order_of_kernels_gets_one_region_each(kinds):
    regions = regions_of(tuple(kinds))
    assert len(regions) == len(kinds)
    assert "layer.norms" not in {
        r for k, r in zip(kinds, regions, strict=True) if k is Kind.MULTIPLY
    }


@pytest.mark.parametrize("runtime", ["cuda", "hip"])
def test_steps_are_split_by_phase_and_replays_into_their_kernels(tmp_path, runtime):
    trace = Trace(runtime=runtime).step(forward(), annotation(prefill=900), us={MLP: 200})
    trace.step(forward(), annotation(40, 3)).step(forward(), DECODE, graph=True)
    trace.step(forward(), "execute_8_context_0(sq0sk0sqsq0sqsk0)_generation_8(sq8sk99)", graph=True)
    result = summary(trace.save(tmp_path / "rank0.json"))
    assert counts(result) == {"prefill": 1, "mixed": 1, "decode": 2}
    assert [result["phases"][phase]["graph_steps"] for phase in ("prefill", "decode")] == [0, 2]
    assert region_us(result) == trace.true_us
    assert result["kernel_ms"] == pytest.approx(sum(trace.true_us.values()) / 1000)
    rows = {row["region"]: row for row in result["regions"] if row["phase"] == "decode"}
    assert sum(row["share"] for row in rows.values()) == pytest.approx(1)
    assert rows["unclassified"]["share"] == result["unclassified_share"] == 0
    top = rows[MLP]["kernels"][0]
    assert (top["name"], top["calls"], top["self_ms"]) == (kernels.CUBLAS, 6, pytest.approx(0.06))


def test_vllms_first_annotation_counts_requests(tmp_path):
    trace = Trace()
    for new, continuing in ((1, 0), (2, 1), (0, 3), (0, 3)):
        trace.step(forward(), f"execute_new_{new}_cached_{continuing}")
    result = summary(trace.save(tmp_path / "t.json"))
    assert counts(result) == {"prefill": 1, "mixed": 1, "decode": 2}


def test_without_annotations_a_replayed_step_decodes(tmp_path):
    trace = Trace().step(forward()).step(forward(), graph=True).step(forward(), graph=True)
    result = summary(trace.save(tmp_path / "t.json"))
    assert counts(result) == {"unknown": 1, "decode": 2}
    assert region_us(result) == trace.true_us


CONTEXT = "fmhaSm100aKernel_QkvE4m3OBfloat16H64PagedKvCausalP16VarSeqQ128Kv128PersistentContext"
FOR_GEN = "fmhaSm100fKernel_QkvE4m3OBfloat16H128PagedKvCausalP64VarSeqQ8Kv128StaticSwapsAbForGen"
ROCM_PAGED = "void paged_attention_ll4mi_QKV_mfma16_kernel<__hip_bfloat16>"
PREPARE_PREFILL = kernels.within("step.execute", "_prepare_prefill_inputs_kernel")
PREPARE = kernels.within(
    "step.execute", "_prepare_pos_seq_lens_kernel", "_combine_sampled_and_draft_tokens_kernel"
)


def attending(*names):
    return forward(kernels.dense([kernels.CUBLAS], names))


def phases(tmp_path, trace):
    return [step.phase for step in steps_of(torch_trace.read_trace(trace.save(tmp_path / "t")))]


@pytest.mark.parametrize(
    ("names", "phase"),
    [
        ([CONTEXT], "prefill"),
        ([CONTEXT, FOR_GEN], "prefill"),
        ([FOR_GEN], "decode"),
        ([kernels.FLASHINFER, FOR_GEN], "unknown"),
        ([FOR_GEN.replace("H128", "HQk576HV512")], "unknown"),
        (["_fwd_kernel", ROCM_PAGED], "prefill"),
        ([ROCM_PAGED], "decode"),
        (["kernel_unified_attention_2d", "kernel_unified_attention_3d"], "decode"),
        (["kernel_unified_attention_2d"], "unknown"),
        (["_causal_conv1d_fwd_kernel", "_causal_conv1d_update_kernel", kernels.FA3], "prefill"),
        (["_causal_conv1d_update_kernel", kernels.FA3], "decode"),
        ([kernels.FLASHINFER], "unknown"),
        ([kernels.FLASH_MLA], "unknown"),
    ],
)
def test_without_annotations_only_a_kernel_of_one_phase_shows_it(tmp_path, names, phase):
    assert phases(tmp_path, Trace().step(attending(*names))) == [phase]


def test_the_runners_own_kernels_show_a_prefill_whatever_the_attention(tmp_path):
    trace = (
        Trace().step(PREPARE + forward()).step(PREPARE_PREFILL + PREPARE + forward(), graph=True)
    )
    trace.step(PREPARE + forward())
    # The first step's tokens are copied out on another stream, after the second step has begun.
    copy = next(event for event in trace.events if "DtoH" in event["name"])
    copy |= {"ts": copy["ts"] + 45, "tid": 8}
    assert phases(tmp_path, trace) == ["decode", "prefill", "decode"]
    assert "include the mixed" in " ".join(command("summary", tmp_path / "t").stdout.split())


def test_draft_tokens_are_not_taken_for_a_prefill(tmp_path):
    verify = [*PREPARE, *attending(CONTEXT), ("_rejection_kernel", "step.sample")]
    draft = PREPARE_PREFILL + attending(CONTEXT)
    assert phases(tmp_path, Trace().step(verify).step(draft)) == ["decode", "unknown"]
    # This drafter's choice of tokens does not show, so it is read as the start of the next step.
    assert phases(tmp_path, Trace().step(draft[:-2]).step(verify)) == ["decode"]


@pytest.mark.parametrize(("mlp_us", "warns"), [(500, True), (11, False)])
def test_unknown_steps_of_unlike_lengths_are_said_to_be_pooled(tmp_path, mlp_us, warns):
    path = Trace().step(forward(), us={MLP: mlp_us}).step(forward()).save(tmp_path / "t.json")
    assert counts(summary(path)) == {"unknown": 2}
    assert ("may mix prefill" in " ".join(command("summary", path).stdout.split())) == warns


def test_a_second_forward_in_a_step_is_the_drafters(tmp_path):
    draft = [(name, "spec.draft") for name, _ in forward(layers=1)]
    trace = Trace().step(forward() + draft * 2, DECODE)
    assert region_us(summary(trace.save(tmp_path / "t.json"))) == trace.true_us


def test_an_unknown_kernel_is_unclassified_and_shown(tmp_path):
    layer = [*LAYERS["AWQ"], ("zqx_kernel", "unclassified")]
    trace = Trace().step(forward(layer), DECODE, us={"unclassified": 100})
    path = trace.save(tmp_path / "t.json")
    assert region_us(summary(path)) == trace.true_us
    text = command("summary", path).stdout
    assert "zqx_kernel" in text
    assert f"Unclassified: {300 / sum(trace.true_us.values()):.1%}" in text


def test_with_no_known_attention_no_multiply_is_placed(tmp_path):
    trace = Trace().step(forward(kernels.dense([kernels.CUBLAS], ["zqx_kernel"])), DECODE)
    assert not {MLP, "model.logits"} & region_us(summary(trace.save(tmp_path / "t.json"))).keys()


def test_an_unknown_kernel_goes_by_the_operator_that_launched_it(tmp_path):
    trace = Trace().step(forward(kernels.dense(["zqx_kernel"], [kernels.FA3])), DECODE)
    trace.event("cpu_op", "aten::mm", 0, 1, **{"External id": 5})
    for event in trace.events:
        event["args"] |= {"External id": 5} if event["name"] == "zqx_kernel" else {}
    assert region_us(summary(trace.save(tmp_path / "t.json"))) == trace.true_us


def test_idle_time_leaves_out_a_wait_for_a_request(tmp_path):
    trace, step = Trace(), forward()
    trace.step(step, annotation(prefill=50)).step(step, annotation(prefill=50), wait_us=10**6)
    for _ in range(3):
        trace.step(step, DECODE, wait_us=10 * len(step))
    result = summary(trace.save(tmp_path / "t.json"))
    assert result["phases"]["prefill"]["idle_ms"] == 0
    assert result["phases"]["decode"]["idle_share"] == pytest.approx(0.5)
    assert "--enforce-eager" in next(f for f in result["findings"] if f["problem"])["advice"]


def launched_early(trace, stream=7):
    """Every other kernel starts 8 us before the one before it ends."""
    for event in [event for event in trace.events if event["pid"] == 0][1::2]:
        event |= {"ts": event["ts"] - 8, "dur": event["dur"] + 8, "tid": stream}
    return trace


@pytest.mark.parametrize("stream", [7, 8])
def test_a_kernel_that_was_launched_early_does_not_count_its_wait(tmp_path, stream):
    trace = launched_early(decoding(steps=1), stream)
    result = summary(path := trace.save(tmp_path / "t.json"))
    assert region_us(result) == trace.true_us
    assert result["phases"]["decode"]["overlap_ms"] == pytest.approx(len(forward()) // 2 * 0.008)
    assert "kernels overlap by" in " ".join(command("summary", path).stdout.split())


def test_a_long_kernel_on_another_stream_has_only_the_time_in_which_no_other_runs(tmp_path):
    trace = Trace().step(forward(), DECODE, gap_us=2)
    beside = [event for event in trace.events if event["pid"] == 0][5]
    trace.events.append(beside | {"name": "zqx_kernel", "tid": 8, "dur": 59})
    result = summary(trace.save(tmp_path / "t.json"))
    assert region_us(result) == trace.true_us | {"unclassified": 9}
    assert result["phases"]["decode"]["overlap_ms"] == pytest.approx(0.05)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 20), st.booleans()), min_size=1))
def test_each_instant_is_one_kernels_or_idle(times):
    each = [torch_trace.Kernel(start, us, "k", int(second)) for start, us, second in sorted(times)]
    spans = [torch_trace.Span(start, start + 1, DECODE) for start in (0, 1)]
    steps = steps_of(torch_trace.Trace("t", 0, None, True, each, spans, None))
    busy = {instant for start, us, _ in times for instant in range(start, start + us)}
    own_us = sum(us for _, us, _ in times) - 1000 * sum(step.overlap_ms for step in steps)
    assert own_us == pytest.approx(len(busy), abs=1e-6)
    whole_us = max(kernel.end_us for kernel in each) - each[0].start_us
    assert sum(kernel.idle_us for kernel in each) == whole_us - len(busy)


def test_one_long_pause_is_not_blamed_on_launches(tmp_path):
    trace = decoding().step(forward(), DECODE, wait_us=10**6)
    findings = summary(trace.save(tmp_path / "t.json"))["findings"]
    assert not any(finding["problem"] for finding in findings)
    assert "one pause of 1.00 s" in findings[1]["text"]


def test_a_directory_of_traces_is_a_servers_ranks(tmp_path):
    for rank, mlp_us in enumerate((10, 30)):
        decoding(us={MLP: mlp_us}, rank=rank).save(tmp_path / f"rank{rank}.1.pt.trace.json.gz")
    Trace().save(tmp_path / "host.async_llm.1.pt.trace.json.gz")

    def mlp_ms(*options):
        return next(r for r in summary(tmp_path, *options)["regions"] if r["region"] == MLP)[
            "self_ms"
        ]

    assert (mlp_ms(), mlp_ms("--rank", 1)) == pytest.approx((0.18, 0.27))
    assert "async_llm" in summary(tmp_path)["notes"][0]
    assert "ranks [0, 1]" in error("summary", tmp_path, "--rank", 2)
    assert "phases ['decode']" in error("summary", tmp_path, "--phase", "prefill")
    assert "do not apply" in error("summary", tmp_path, "--since", "10m")


@pytest.mark.parametrize(
    "saved",
    [
        gzip.compress,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: data.decode().encode("utf-16"),
        lambda data: json.dumps(json.loads(data), sort_keys=True).encode(),
        lambda data: json.dumps(json.loads(data)["traceEvents"]).encode(),
        lambda data: data.replace(b"cudaGraphLaunch", b"cudaGraphLaunch\xff"),
    ],
)
def test_a_trace_as_users_save_it(tmp_path, saved):
    clean = decoding().save(tmp_path / "clean.json")
    (tmp_path / "renamed").write_bytes(saved(clean.read_bytes()))
    assert summary(tmp_path / "renamed")["regions"] == summary(clean)["regions"]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("t.json", lambda data: data[: len(data) // 2], "cut short"),
        ("t.json.gz", lambda data: gzip.compress(data)[:-200], "cut short"),
        ("t.pt.trace.json", lambda data: b"", "is empty"),
        ("t.pt.trace.json", lambda data: b"<html>", "not valid JSON"),
        ("t.pt.trace.json", lambda data: b"PK\x03\x04", "cut short or damaged"),
        ("t.json", lambda data: b'{"schemaVersion": 2, "layers": []}', "not a trace"),
        ("t.json", lambda data: b'{"traceEvents": [{"ts": 1e300}]}', "not a trace"),
        ("t.json", lambda data: b'{"traceEvents": [{"name": "Paint", "dur": 1}]}', "none of the"),
        (
            "t.json",
            lambda data: data.replace(b'"kernel"', b'"x"').replace(b"gpu_", b""),
            "no kernels",
        ),
        (
            "t.json",
            lambda data: data.replace(b"execute_", b"").replace(b"lashAttn", b""),
            "not look like",
        ),
    ],
)
def test_a_trace_that_cannot_be_used_says_why(tmp_path, name, damage, message):
    (tmp_path / name).write_bytes(damage(decoding().save(tmp_path / "whole").read_bytes()))
    assert message in error("summary", tmp_path / name)


@pytest.mark.parametrize("name", ["t.json", "t.json.gz"])
def test_an_oversized_trace_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(trace_events, "MAX_TRACE_BYTES", 10_000)
    assert "the limit for a trace" in error("summary", decoding().save(tmp_path / name))


@pytest.fixture
def small_pieces(monkeypatch):
    """Returns the sizes of the pieces that were parsed."""
    sizes, decode = [], trace_events._decode
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 331)
    monkeypatch.setattr(trace_events, "_PIECE_BYTES", 1000)
    monkeypatch.setattr(trace_events, "_decode", lambda d: sizes.append(len(d)) or decode(d))
    return sizes


@pytest.mark.parametrize("order", ["events last", "events first", "events alone"])
def test_a_trace_is_read_in_pieces_whatever_looks_like_a_cut(tmp_path, small_pieces, order):
    trace = decoding(steps=20, rank=3)
    trace.step([*forward(), ('zqx"},{"name": "}, {', "unclassified")] * 9, DECODE)
    for event in trace.events[::3]:
        event["args"]["inputs"] = [{"a": 1}, {"b": "},{"}]
    # Objects in another list are no events, whatever they look like.
    others = {"samples": trace.events[:40]} | trace.head
    events = {"traceEvents": trace.events}
    whole = {"events last": others | events, "events first": events | others}
    path = tmp_path / "t.pt.trace.json"
    path.write_text(json.dumps(whole.get(order, trace.events)))
    result = summary(path)
    assert result["kernel_ms"] == pytest.approx(sum(trace.true_us.values()) / 1000)
    assert result["traces"][0]["rank"] == (3 if order in whole else None)
    assert max(small_pieces) < path.stat().st_size / 5


def test_damage_in_a_late_piece_is_refused_without_a_false_position(tmp_path, small_pieces):
    data = decoding(steps=20).save(tmp_path / "t.json").read_bytes()
    middle = data.index(b'"ts"', len(data) // 2)
    (tmp_path / "t.json").write_bytes(data[:middle] + b"?" + data[middle:])
    message = error("summary", tmp_path / "t.json")
    assert "not valid JSON" in message
    assert "byte" not in message


def test_traces_of_unlike_devices_are_not_pooled(tmp_path):
    paths = decoding().save(tmp_path / "a.json"), decoding(gpu="L4").save(tmp_path / "b.json")
    assert "different devices" in error("summary", *paths)


def test_traces_and_records_do_not_mix(tmp_path):
    trace, folder = decoding().save(tmp_path / "t.json"), write_launch(tmp_path, serve(20))
    for name in ("summary", "compare"):
        assert "Give either traces" in error(name, trace, folder)


def test_a_kernels_name_stays_text(tmp_path):
    trace = Trace().step([*forward(), ("\x1b[2J[red]zqx\nkernel", "unclassified")], DECODE)
    assert "\\x1b[2J[red]zqx\\nkernel" in command("summary", trace.save(tmp_path / "t.json")).stdout


def compared(tmp_path, base, new, *options, status=0):
    paths = base.save(tmp_path / "base.json"), new.save(tmp_path / "new.json")
    assert command("compare", *paths, *options, status=status).stdout
    return json.loads(command("compare", *paths, *options, "--json", status=status).stdout)


def test_compare_names_the_region_and_the_kernel_that_slowed(tmp_path):
    result = compared(tmp_path, decoding(), decoding(us={MLP: 12}), "--fail-above", 5, status=1)
    (row,) = result["regressions"]
    assert (row["region"], row["change_percent"]) == (MLP, pytest.approx(20))
    assert result["kernel_changes"][0]["name"] == kernels.CUBLAS


def test_more_overlap_in_the_same_time_is_no_regression(tmp_path):
    result = compared(tmp_path, decoding(), launched_early(decoding(), 8), "--fail-above", 5)
    assert result["regressions"] == result["kernel_changes"] == []
    assert result["new"]["traces"][0]["kernel_ms"] == result["base"]["traces"][0]["kernel_ms"]


def test_another_mix_of_batches_is_no_regression(tmp_path):
    new = decoding()
    for _ in range(9):
        new.step(forward(), annotation(decode=64), us={MLP: 50})
    assert compared(tmp_path, decoding(), new, "--fail-above", 5)["regressions"] == []


def test_the_gate_does_not_judge_batches_of_other_sizes(tmp_path):
    result = compared(tmp_path, decoding(), decoding(tokens=64), "--fail-above", 5, status=2)
    assert not result["comparable"]
