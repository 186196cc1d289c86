"""`vllm_probe.load`, and its page."""

import doctest
import re
import shutil
import sys
import tempfile
from datetime import timedelta, timezone
from pathlib import Path

import pyarrow.parquet
import pytest

import vllm_probe
from tests.unit.analysis.workload import command, summary

ROOT = Path(__file__).parents[3]
V1 = ROOT / "tests/fixtures/formats/v1"
PAGE = (ROOT / "docs/notebooks.md").read_text()
SLO = "e2el:2000"


@pytest.fixture(scope="module")
def run():
    return vllm_probe.load(V1 / "preempted", slo=SLO)


def test_the_page_s_example_prints_what_it_shows(monkeypatch):
    monkeypatch.chdir(ROOT)
    (example,) = re.findall(r"^```pycon\n(.*?)^```", PAGE, re.M | re.S)
    test = doctest.DocTestParser().get_doctest(example, {}, "notebooks.md", None, 0)
    result = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(test)
    assert result.attempted and not result.failed


def test_the_page_names_every_column(run):
    columns = {re.sub(r"^cause_.*", "cause_KIND_ms", c) for c in run.requests.columns}
    columns |= {c for c in run.steps.columns if not c.startswith("cause_")}
    assert columns - set(re.findall(r"`(\w+)`", PAGE)) == set()


def test_it_gives_what_the_commands_give(run, tmp_path):
    assert run.summary() == summary(V1 / "preempted", "--slo", SLO)
    command("export", V1 / "preempted", "-o", tmp_path / "a.parquet", "--slo", SLO)
    for table, name in ((run.forwards, "a"), (run.requests, "a.requests"), (run.steps, "a.steps")):
        exported = pyarrow.parquet.read_table(tmp_path / f"{name}.parquet")
        assert table.to_arrow().equals(exported)
        assert table.to_polars().to_dicts() == exported.to_pylist()
        assert table.to_pandas()["time_unix_us"].tolist() == exported["time_unix_us"].to_pylist()
        assert len(table) == exported.num_rows > 0


def test_a_datetime_is_in_utc_unless_it_has_a_zone(run):
    since, until = run.steps.to_pandas()["started_utc"][[40, 60]] + timedelta(microseconds=100)
    until = until.to_pydatetime().replace(tzinfo=timezone.utc)
    part = vllm_probe.load(
        str(V1 / "preempted"), since, until.astimezone(timezone(timedelta(hours=2)))
    )
    assert part.steps.to_polars()["engine_step"].to_list() == list(range(40, 61))


@pytest.mark.parametrize(
    "path", [V1 / "rollups", V1 / "capture", "a.prom"], ids=lambda path: Path(path).name
)
def test_an_input_with_no_raw_records_has_a_summary_and_says_why_it_has_no_tables(path, tmp_path):
    (tmp_path / "a.prom").write_text(
        '# TYPE vllm:num_requests_running gauge\nvllm:num_requests_running{model_name="m"} 1\n'
    )
    run = vllm_probe.load(tmp_path / path, slo=SLO)
    assert run.summary() == summary(tmp_path / path, "--slo", SLO)
    with pytest.raises(ValueError, match=r"no requests.*(pruned|trace|BI100_PROFILE=1)"):
        run.requests.to_pandas()


def test_nothing_is_printed_or_left_behind(tmp_path, monkeypatch, capfd):
    archive = shutil.make_archive(tmp_path / "run", "gztar", V1 / "analysis")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    for _ in range(2):
        run = vllm_probe.load(archive)
        assert (len(run.forwards.to_pandas()), len(run.requests.to_pandas())) == (16, 0)
        assert list(scratch.iterdir()) == []
    assert archive in run.notes[0]
    assert "No requests or steps" in repr(run)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"path": V1 / "absent"}, FileNotFoundError, "absent"),
        ({"path": ROOT / "pyproject.toml"}, ValueError, "No records"),
        ({"path": "-"}, ValueError, "pipe"),
        ({"since": "noon"}, ValueError, "^since 'noon' is not a time"),
        ({"until": 10}, TypeError, "until"),
        ({"slo": "ttft"}, ValueError, "slo"),
    ],
)
def test_bad_arguments_raise_ordinary_errors(arguments, error, text):
    with pytest.raises(error, match=text):
        vllm_probe.load(**{"path": V1 / "preempted"} | arguments)


@pytest.mark.parametrize("name", ["pandas", "polars", "pyarrow"])
def test_a_missing_library_is_named(run, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=f"pip install {name}"):
        getattr(run.steps, f"to_{name.removeprefix('py')}")()
