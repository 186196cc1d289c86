"""What `summary` shows without --details."""

import pytest

from tests.unit.analysis import engine_model as planted
from tests.unit.analysis.engine_model import simulate
from tests.unit.analysis.workload import (
    as_older_tools_wrote,
    command,
    serve,
    summary,
    write_jsonl,
    write_launch,
    write_lines,
)
from vllm_probe.analysis.render.terminal import wrap


def shown(*arguments):
    return command("summary", *arguments).stdout


def height(text):
    return sum(len(wrap(line, 80, indent=5)) or 1 for line in text.splitlines())


@pytest.mark.parametrize(
    "knobs", [{}, planted.LONG_PROMPTS, planted.FEW_BLOCKS, planted.STOPPED_WORKER]
)
def test_a_simple_incident_fits_one_screen(knobs, tmp_path):
    folder = simulate(tmp_path, **knobs).folder
    result, text = summary(folder), shown(folder)
    assert height(text) <= 24 < height(shown(folder, "--details"))
    first = result["findings"][0]
    parts = [result["verdict"], "Between tokens", first["text"], *first["evidence"]]
    parts += [*filter(None, [first["advice"]]), f"{result['records']} records", "--details"]
    assert sorted(parts, key=text.index) == parts


def test_only_the_first_cause_has_its_evidence_and_advice(tmp_path):
    folder = simulate(tmp_path, **planted.LONG_PROMPTS, **planted.GAP).folder
    first, second = [each for each in summary(folder)["findings"] if each["problem"]]
    text, details = shown(folder), shown(folder, "--details")
    assert first["advice"] in text and f"2. {second['text'][:40]}" in text
    for part in (second["advice"], *second["evidence"]):
        assert part not in text and part in details


def test_the_tables_show_where_they_are_the_answer(tmp_path):
    folder = write_launch(tmp_path, serve(10))
    hand_flushed = write_jsonl(tmp_path / "a.jsonl", map(as_older_tools_wrote, serve(10)))
    timers = write_lines(tmp_path / "a.log", ["[BI100_PROFILE] moe.routed 1.000 ms"])
    assert shown(folder) != shown(folder, "--details")
    for given in ([folder, "--rank", 0], [folder, "--phase", "decode"], [hand_flushed], [timers]):
        assert shown(*given) == shown(*given, "--details")
