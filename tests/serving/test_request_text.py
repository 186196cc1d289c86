"""An exception that quotes a request leaves its text in nothing that the probe writes."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serving import checks
from tests.serving.server import Server, probe_command, probe_json, until
from vllm_probe.crash.verdict import previous_failure

REQUEST = {
    "prompt": "Dear doctor, my name is Markerprompt",
    "stop": "Markerstop",
    "schema": {"type": "object", "properties": {"Markerschema": {"type": "string"}}},
    "request_id": "Markerid@example.com",
}


def send(server):
    body = {"model": "dense", "prompt": REQUEST["prompt"], "stop": [REQUEST["stop"]]}
    body |= {"max_tokens": 4, "structured_outputs": {"json": REQUEST["schema"]}}
    return server.request("/v1/completions", body, 60, **{"X-Request-Id": REQUEST["request_id"]})


@pytest.mark.parametrize(
    ("place", "rank", "role"),
    [
        pytest.param("mlp", 0, "worker", marks=pytest.mark.extended),
        pytest.param("engine", None, "engine", marks=pytest.mark.extended),
        ("api_server", None, "api_server"),
    ],
)
def test_only_the_type_and_the_code_are_kept(tmp_path, place, rank, role):
    with Server("0.32", tmp_path, faults=True, PLANTED_OUTSIDE_WORKERS=1) as server:
        send(server.ready())
        with server.fault(rank=rank, place=place, do="quote", request=REQUEST):
            ThreadPoolExecutor(1).submit(send, server)
            until(server.bundles, 30, "bundle")
            server.process.wait(90)
    assert "Markerprompt" in server.log, "vLLM's own traceback has it"
    ours = [line for line in server.log.splitlines() if "[log.py:" in line]
    assert any("[VLLM_PROBE_FAILURE]" in line for line in ours)
    notice = previous_failure(server.directory / "99990101T000000Z-0123abcd")
    assert "ValueError" in notice
    shown = [
        probe_command(command, server.directory, *options).stdout
        for command, *options in (["explain"], ["summary", "--details"], ["top"])
    ]
    for name, source in (("folder.html", server.directory), ("log.html", server.log_path)):
        assert probe_command("report", source, "-o", tmp_path / name).returncode == 0
        shown.append((tmp_path / name).read_text())
    for text in (*ours, notice, *shown):
        for marker in ("Markerprompt", "Markerstop", "Markerschema", "Markerid", "doctor"):
            assert marker not in text
    checks.assert_in_no_file(list(server.folder.iterdir()), "Marker", "doctor")

    verdict = probe_json("explain", server.directory)
    assert verdict["evidence"] == "ValueError: cannot serve <redacted> does not fit <redacted>"
    assert (
        "planted_faults.py" in verdict["raised_at"]
        and "in refuse: {}[stop]" in verdict["raised_at"]
    )
    with open(verdict["source"]) as bundle:
        assert json.load(bundle)["process"]["role"] == role
    assert probe_json("summary", server.directory)["findings"][0]["kind"] == "crash"
