import pytest

from tests.unit.analysis.kernels import MLP, Trace, forward
from tests.unit.analysis.workload import command, serve, summary, write_launch
from vllm_probe.analysis.cards import card_named

H100 = "NVIDIA H100 80GB HBM3"
# A forward takes 10 ms.
WORK = {"step_flops": 989 * 10**9, "step_bytes": 268 * 10**8}
WORK |= dict.fromkeys(("attention_flops", "attention_bytes", "mlp_flops", "mlp_bytes"), 10**9)


def launch(tmp_path, gpu=H100, work=WORK, hidden=(), **flags):
    records = serve(20, hidden=hidden, plant=lambda step: step.metadata.update(work))
    return write_launch(tmp_path, records, gpu_name=gpu, flags={"dtype": "bfloat16"} | flags)


def parts(path):
    return {row["part"]: row for row in summary(path)["near_limit"]["parts"]}


def test_shares_of_a_known_cards_peaks(tmp_path):
    folder = launch(tmp_path)
    found, regions = parts(folder), {row["region"]: row for row in summary(folder)["regions"]}
    assert found["step"]["bandwidth_share"] == pytest.approx(0.8, rel=1e-3)
    assert found["step"]["compute_share"] == pytest.approx(0.1, rel=1e-3)
    assert found["mlp"]["gb_per_sec"] == pytest.approx(1000 / regions[MLP]["self_ms"], rel=1e-3)
    text = command("summary", folder, "--details").stdout
    assert "By vLLM's estimate, a decode step reaches 80% of the card's peak memory" in text
    assert "can gain little" in text


def test_a_wait_for_the_host_is_not_taken_for_the_steps_work(tmp_path):
    records = serve(20, plant=lambda step: step.metadata.update(WORK, prepare_us=5200))
    for record in records:
        record["regions"]["step.execute"]["total_ms"] += 5
        record["regions"]["step.execute"]["host_ms"] += 5
    step = parts(write_launch(tmp_path, records, gpu_name=H100))["step"]
    assert step["bandwidth_share"] == pytest.approx(0.8, rel=1e-3)


def test_an_unknown_card_gets_rates_alone(tmp_path):
    folder = launch(tmp_path, gpu="Iluvatar BI-V100")
    step = parts(folder)["step"]
    assert (step["gb_per_sec"], step["bandwidth_share"]) == (pytest.approx(2680, rel=1e-3), None)
    assert "of the card's peak" not in command("summary", folder, "--details").stdout


@pytest.mark.parametrize(
    ("method", "share"), [("fp8", pytest.approx(0.05, rel=1e-2)), ("awq", None)]
)
def test_peak_compute_goes_by_the_precision(tmp_path, method, share):
    assert parts(launch(tmp_path, quantization=method))["step"]["compute_share"] == share


def test_a_part_that_was_not_timed_is_absent(tmp_path):
    assert parts(launch(tmp_path, hidden=("layer.mlp", "layer.full_attn"))).keys() == {"step"}


def test_an_impossible_share_is_put_down_to_the_estimate(tmp_path):
    folder = launch(tmp_path, work=WORK | {"step_bytes": 10**11})
    assert "the estimate is too high" in command("summary", folder, "--details").stdout


def test_records_without_estimates_have_no_section(tmp_path):
    assert summary(launch(tmp_path, work={}))["near_limit"] is None


def test_a_capture_has_the_layers_of_a_replay(tmp_path):
    trace = Trace(H100).step(forward(), "vllm_probe step 7", graph=True, us={MLP: 100})
    trace.head["vllm_probe"] = {
        "process": {"role": "worker", "host": "node-a", "pid": 90},
        "dtype": "bfloat16",
        "steps": [{"step": 7, "phase": "decode", "tokens": 8, "work": WORK}],
    }
    mlp = parts(trace.save(tmp_path / "t.json"))["mlp"]
    assert mlp["bandwidth_share"] == pytest.approx(1e9 / 0.9e-3 / 3350e9)


@pytest.mark.parametrize(
    ("name", "gb_per_sec"),
    [
        ("NVIDIA A100-SXM4-80GB", 2039),
        ("NVIDIA A100 80GB PCIe", 1935),
        ("NVIDIA H20", 4000),
        ("NVIDIA H200", 4800),
        ("Tesla T4", 320),
        ("AMD Instinct MI300X", 5300),
        ("AMD Instinct MI300X OAM", 5300),
        ("AMD Instinct MI355X", 8000),
        ("NVIDIA H20-3e", 4800),
        ("NVIDIA GH200 480GB", 4000),
        ("NVIDIA GH200 144G HBM3e", 4900),
        ("NVIDIA GB200", 8000),
        ("NVIDIA B300 SXM6 AC", 7700),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 1597),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 1792),
        ("NVIDIA L20Y", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", None),
    ],
)
def test_a_card_is_known_only_by_its_whole_name(name, gb_per_sec):
    assert getattr(card_named(name), "gb_per_sec", None) == gb_per_sec
