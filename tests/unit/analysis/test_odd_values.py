"""Records that are whole and hold what no server would write must never cause a traceback."""

import json
import random

import pytest
from typer.testing import CliRunner

from tests.unit.analysis.workload import START_US, serve, stall, write_jsonl, write_launch
from vllm_probe.cli import app

ODD = [0, -1, 1, 2**31, 2**32 - 1, 2**63 - 1, 2**64 - 1, 10**30, 10**17, 1e308, 1e-320, 1e12, 0.5]
ODD += [float("nan"), True, None, "", "7", "\0", "é\ud800", "startup", [], {}]


def spoil(value, rng, rate):
    if not isinstance(value, dict):
        return rng.choice(ODD) if rng.random() < rate else value
    return {key: spoil(item, rng, rate) for key, item in value.items() if rng.random() > rate / 3}


@pytest.mark.parametrize("seed", range(4))
def test_every_command_copes(seed, tmp_path):
    rng = random.Random(seed)
    rate = (0.01, 0.05, 0.002)[seed % 3]
    folder = write_launch(tmp_path, [])
    records = serve(150, ranks=2, noise=0.2, prefill_every=7, seed=seed)
    for record in records if seed % 2 else ():
        entered_us = record["metadata"]["time_unix_us"] - START_US
        record["metadata"] |= {"monotonic_us": entered_us, "sample_gap_us": 50}
    write_jsonl(folder / "records-a-1.jsonl", [spoil(record, rng, rate) for record in records])
    stalls = [
        stall(kind, n, typical_seconds=0.01) for n in range(40) for kind in ("slow_forward", "gc")
    ]
    write_jsonl(folder / "stalls-a-1.jsonl", [spoil(each, rng, 0.1) for each in stalls])
    for arguments in (
        ["summary", folder],
        ["summary", folder, "--details"],
        ["compare", folder, write_launch(tmp_path / "clean", records)],
        ["compare", tmp_path / "clean", folder, "--json"],
        ["summary", folder, "--json"],
        *([name, folder, "-o", tmp_path / name] for name in ("report", "trace", "export")),
    ):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        if arguments[0] == "summary" and "--json" in arguments:
            counts = json.loads(result.stdout)
            assert counts["records"] + counts["skipped"] + counts["duplicates"] == len(records)
