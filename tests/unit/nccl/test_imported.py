"""`nccl-check --from`. The sample is made up, in nccl-tests' layout."""

import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from vllm_probe.cli import app
from vllm_probe.formats.check import Check
from vllm_probe.nccl.text import describe

FIXTURES = Path(__file__).parents[2] / "fixtures"
SAMPLE = (FIXTURES / "nccl-tests/a100-8.txt").read_text()
CURVE = [(32768, 1.57), (1 << 20, 21.82), (1 << 24, 118.39), (1 << 28, 208.88), (1 << 30, 228.01)]


def run(text, *options, link="nvlink"):
    arguments = ["nccl-check", "--from", "-", "--link", link, *options]
    return CliRunner().invoke(app, arguments, input=text)


def graded(text, *options, **keywords):
    return json.loads(run(text, "--json", *options, **keywords).stdout)


def rewrite(change_row, change_header=lambda line: line):
    lines = [
        change_header(line) if line.startswith("#") else " ".join(change_row(line.split()))
        for line in SAMPLE.splitlines()
    ]
    return "\n".join(lines)


def old_header(line):
    return line.replace("root", "").replace("#wrong", "error").replace("Group  0 ", "")


SHAPES = {
    "as printed": SAMPLE,
    "windows": ("\ufeff" + SAMPLE.replace("\n", "\r\n")).encode(),
    "powershell": SAMPLE.encode("utf-16"),
    "no root column": rewrite(lambda w: [*w[:4], *w[5:8], "2e-07", *w[9:12], "2e-07"], old_header),
    "iterations and timestamps": rewrite(
        lambda w: [*w[:9], *"1234", *w[9:], *"1234", "2026-01-02 03:04:05"],
        lambda line: (
            line.replace("#wrong", "#wrong i_min i_max i_p99 i_cv%") + " timestamp"
            if "#wrong" in line
            else line
        ),
    ),
    "not validated": rewrite(lambda w: [*w[:8], "N/A", *w[9:12], "N/A"]),
    "rows alone": rewrite(lambda w: w, lambda line: ""),
    "mpirun tags": re.sub(r"(?m)^", "[1,0]<stdout>:", SAMPLE),
    "srun labels": re.sub(r"(?m)^", " 0: ", SAMPLE),
    "nccl debug": SAMPLE.replace("#\n", "node-a:313:313 [0] NCCL INFO Connected all rings\n"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_curve(shape):
    check = graded(SHAPES[shape], "--gpu", "a100")
    assert (check["status"], check["world_size"], check["latency_us"]) == ("OK", 8, 31.2)
    assert [(size["bytes"], size["busbw_gb_per_sec"]) for size in check["sizes"][1:]] == CURVE
    # Printed as 0.00, which must not grade as a dead link.
    assert check["sizes"][0]["status"] == "OK"


def test_major_exits_with_1_and_gives_causes():
    def slower(w):
        figures = [float(w[5]) / 0.4, float(w[6]) * 0.4, float(w[7]) * 0.4]
        return [*w[:5], *[*(f"{figure:.2f}" for figure in figures), "0"] * 2]

    assert run(SAMPLE).exit_code == 0
    result = run(rewrite(slower))
    assert result.exit_code == 1
    assert "MAJOR" in result.stdout
    assert "nvidia-smi nvlink --status" in result.stdout


@pytest.mark.parametrize(
    "text",
    [
        rewrite(lambda w: [*w[:12], "3" if w[0] == "1048576" else "0"]),
        SHAPES["no root column"].replace("21.82 2e-07", "21.82 1e+00").replace("0 OK", "1 FAILED"),
    ],
)
def test_wrong_sums_are_major_however_fast(text):
    check = graded(text)
    assert (check["status"], check["reason"]) == ("MAJOR", "The sums were wrong at 1 MiB.")


@pytest.mark.parametrize(
    ("text", "options", "reason"),
    [
        (SAMPLE.replace("node-a device  7", "node-b device  7"), [], "several hosts"),
        (SAMPLE, ["--gpu", "mi300x"], "Cannot tell: the link of mi300x"),
        ("8388608 2097152 float sum -1 99 80 155 0 99 80 155 0", ["--gpu", "h100"], "than eight"),
        ("8388608 2097152 float sum -1 99 80 0.00 0 99 80 0.00 0", ["--gpu", "h100"], "One rank"),
    ],
)
def test_unknown_says_why(text, options, reason):
    check = graded(text, *options)
    assert check["status"] == "UNKNOWN"
    assert reason in check["reason"]


def pair(busbw):
    """Two ranks' rows, with no list of devices."""
    figures = f"{1e6 / busbw:.1f} {busbw} {busbw} 0"
    return "\n".join(f"{n << 28} 1 float sum -1 {figures} {figures}" for n in (2, 4))


@pytest.mark.parametrize(
    ("gpu", "link", "busbw", "status"),
    [
        ("NVIDIA RTX A6000", "pcie", 1.2, "MAJOR"),
        ("NVIDIA RTX A6000", "pcie", 16.0, "OK"),
        ("NVIDIA RTX A6000", "nvlink", 42.0, "OK"),
        ("Tesla T4", "pcie", 6.5, "OK"),
        ("Example 9000", "pcie", 1.2, "MAJOR"),
        ("Example 9000", "pcie", 9.0, "UNKNOWN"),
        ("Example 9000", "pcie", 30.0, "OK"),
        ("h100", "nvlink", 116.0, "UNKNOWN"),
        ("h100", "nvlink", 12.0, "MAJOR"),
        ("h100", "nvlink", 330.0, "OK"),
        ("h100 sxm", "nvlink", 116.0, "MAJOR"),
        ("NVIDIA H100 80GB HBM3", "nvlink", 116.0, "MAJOR"),
    ],
)
def test_a_grade_must_hold_for_every_link_that_the_card_may_have(gpu, link, busbw, status):
    check = graded(pair(busbw), "--gpu", gpu, link=link)
    assert check["status"] == status
    assert check["reason"].startswith("Cannot tell") == (status == "UNKNOWN")


@pytest.mark.parametrize("before", ["", SAMPLE])
@pytest.mark.parametrize(
    "error", ["NCCL failure common.cu:1 'unhandled system error'", "CUDA failure a.cu:2 'busy'"]
)
def test_a_failed_test_is_major_and_quotes_its_error(before, error):
    text = f"{before}node-a: Test {error}\n .. node-a pid 1: Test failure common.cu:9\n"
    assert run(text).exit_code == 1
    assert "0 ranks" not in run(text).stdout
    assert graded(text)["reason"] == f"The test failed: Test {error}"
    assert graded(text)["sizes"] == (graded(SAMPLE)["sizes"] if before else [])


def other(name, redop="none", root="-1", factor=7 / 8, in_place="0"):
    """Another collective's run, slow enough to be MAJOR if it were graded."""

    def row(w):
        algbw = float(w[6]) / 4
        figures = [w[5], f"{algbw:.2f}", f"{algbw * factor:.2f}"]
        return [*w[:3], redop, root, *figures, "0", *figures, in_place]

    return f"# Collective test starting: {name}_perf\n{rewrite(row)}\n"


OTHERS = [
    other("all_gather"),
    other("reduce_scatter", "sum"),
    other("reduce", "sum", root="0", factor=1),
    other("sendrecv", "sum", factor=1, in_place="N/A"),
]
NAMED = "# Collective test starting: all_reduce_perf_mpi\n" + SAMPLE
ERROR = "node-a: Test NCCL failure common.cu:1 'internal error'\n"


@pytest.mark.parametrize("left_out", ["^$", ".*Collective.*", ".*(Collective|nThread|Rank).*"])
@pytest.mark.parametrize("place", [0, 2, 4])
def test_the_all_reduce_is_found_among_other_collectives(place, left_out):
    def check(*runs):
        return graded(re.sub(left_out, "", "".join(runs)), "--gpu", "a100")

    assert check(*OTHERS[:place], NAMED, *OTHERS[place:]) == check(NAMED)
    assert check(NAMED)["status"] == "OK"


@pytest.mark.parametrize(
    ("failed", "quoted"),
    [
        (OTHERS[0] + ERROR, "internal error"),
        ("# Collective test starting: alltoall_perf\n" + ERROR, "internal error"),
        ("# nThread 1 nGpus 8\n" + ERROR, "internal error"),
        (OTHERS[0].replace("0 OK", "2 FAILED"), "wrong values"),
    ],
)
def test_another_collective_s_failure_is_told_and_not_graded(failed, quoted):
    for check in (graded(failed + NAMED), graded(NAMED + failed)):
        assert (check["status"], check["sizes"]) == ("OK", graded(SAMPLE)["sizes"])
        assert quoted in check["reason"]


def test_an_all_reduce_that_failed_among_other_collectives_is_major():
    failed = "# Collective test starting: all_reduce_perf\n" + ERROR
    assert graded(OTHERS[0] + failed + OTHERS[1])["status"] == "MAJOR"


def test_rows_with_no_in_place_columns():
    assert graded(rewrite(lambda words: words[:9]))["sizes"] == graded(SAMPLE)["sizes"]


def test_a_torn_row_is_skipped_aloud():
    result = run(SAMPLE[: SAMPLE.index("228.01") + 2], "--json")
    assert json.loads(result.stdout)["sizes"][-1]["bytes"] == 1 << 28
    assert "skipped: 1, the first on line 21" in result.stderr


@pytest.mark.parametrize(
    ("text", "link", "message"),
    [
        ("", "nvlink", "no row"),
        (SAMPLE, "ethernet", "--link nvlink"),
        (SAMPLE * 2, "nvlink", "second run"),
        (NAMED + OTHERS[0] + NAMED, "nvlink", "second run"),
        (NAMED + NAMED.partition("\n")[0] + "\n" + ERROR, "nvlink", "second run"),
        ("".join(OTHERS), "nvlink", "another collective"),
        (SHAPES["rows alone"], "nvlink", "Give --gpu"),
        (SAMPLE.replace(" sum ", " none "), "nvlink", "another collective"),
        (SAMPLE.replace(" -1 ", " 0 "), "nvlink", "another collective"),
        (rewrite(lambda w: [*w[:7], f"{float(w[6]) * 7 / 8}", *w[8:]]), "pcie", "another collec"),
        (rewrite(lambda w: [*w[:5], "nan", *w[6:]]), "nvlink", "line 16"),
    ],
)
def test_bad_input_exits_with_2(text, link, message):
    result = run(text, link=link)
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_saved_check_still_opens():
    check = Check.model_validate_json((FIXTURES / "formats/v1/all-reduce-dp0-pp0.json").read_text())
    assert (check.status, check.dp_rank, check.sizes[-1].bytes) == ("UNKNOWN", 0, 67_108_864)
    assert describe(check).startswith("TP all-reduce check: UNKNOWN (2 ranks, ")
