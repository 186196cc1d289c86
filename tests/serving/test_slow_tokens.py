"""Six causes of slow tokens, planted one at a time, with a streaming client as the witness.

One server's flags allow them all, and the traffic chooses among them. Each case is judged by the
summary of its own period.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import pytest

from scripts.demo_client import Request, user
from tests.one_answer import Answer
from tests.rig import read_series
from tests.serving import checks, engine_checks
from tests.serving.engine_checks import Case, assert_why_names, problems, witnessed
from tests.serving.server import Server, probe_command, probe_json, until
from vllm_probe.analysis.read.database import open_database
from vllm_probe.analysis.read.history import History
from vllm_probe.analysis.read.raw_reader import raw_reader
from vllm_probe.analysis.read.reader import findings_of
from vllm_probe.analysis.read.recording import load
from vllm_probe.analysis.read.rollup_reader import RollupReader
from vllm_probe.analysis.read.selection import Selection
from vllm_probe.formats import layout

SEQS = 4
# Room for the longest prompt beside three chats, and not for four requests of 600 tokens.
BLOCKS = ("--block-size", 32, "--num-gpu-blocks-override", 76)
FLAGS = ("--max-model-len", 2048, "--max-num-batched-tokens", 2048, "--max-num-seqs", SEQS, *BLOCKS)
STOPPED_S = 12


def chats(seed, users=SEQS - 1, requests=2, tokens=60):
    return [user((seed, n), requests, 12, tokens + 5 * n, pause_s=n / 20) for n in range(users)]


def long_prompts_among_chats(seed):
    return [*chats(seed, requests=1), user(seed, 4, 1900, 2, pause_s=0.1)]


def more_context_than_blocks(seed):
    """vLLM preempts the newest request. This one is short, so most of its time is that wait."""
    newest = user(seed, 1, 520, 90, pause_s=0.3)
    return [*(user((seed, n), 1, 560, 230) for n in range(SEQS - 1)), newest]


def more_chats_than_seqs(seed):
    return [user((seed, n), 1, 12, 50 + n, pause_s=n / 50) for n in range(4 * SEQS)]


@contextlib.contextmanager
def burners_beside(pid, count=3):
    """They and the process's main thread get one CPU, however many this machine has."""
    cpus = os.sched_getaffinity(pid)
    # The kernel may share a CPU among sessions first, so each has its own.
    burners = [
        subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True)
        for _ in range(count)
    ]
    try:
        for each in (pid, *(burner.pid for burner in burners)):
            os.sched_setaffinity(each, {min(cpus)})
        yield
    finally:
        for burner in burners:
            burner.kill()
            burner.wait()
        os.sched_setaffinity(pid, cpus)


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def first_finding(summary, kind):
    assert problems(summary)[:1] == [kind], summary["findings"]
    return summary["findings"][0]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    # The small cap makes small files, so that some are gzipped. Nothing is pruned yet.
    settings = {"BI100_PROFILE_MAX_MB": 20}
    with Server("0.32", tmp_path_factory.mktemp("slow"), "dense", *FLAGS, **settings) as server:
        server.ready().client.run(chats("warm-up", requests=1, tokens=20))
        yield server


def test_a_healthy_run_has_no_finding(server, tmp_path):
    case = witnessed(lambda attempt: Case(server, chats(("healthy", attempt))))
    assert problems(case.summary) == [], case.summary["findings"]
    assert "healthy" in probe_command("summary", case.folder, *case.window).stdout[:200].lower()
    parts_ms = engine_checks.why(case.folder, case.latest_first_token.id)["parts_ms"]
    assert max(parts_ms, key=parts_ms.get) == "decode"
    case.assert_top_and_the_alerts_agree(tmp_path)


def test_long_prompts_among_short_chats(server, tmp_path):
    case = witnessed(lambda attempt: Case(server, long_prompts_among_chats(("long", attempt))))
    advice = first_finding(case.summary, "prefill_interference")["advice"]
    assert "--max-num-batched-tokens" in advice
    assert "2048" in advice.replace(",", "")
    assert_why_names(case.folder, case.longest_gap, "other_prefills")
    case.assert_top_and_the_alerts_agree(tmp_path)


def test_too_few_kv_blocks(server, tmp_path):
    def run(attempt):
        before = server.metric("vllm:num_preemptions_total")
        case = Case(server, more_context_than_blocks(("blocks", attempt)))
        preemptions = server.metric("vllm:num_preemptions_total") - before
        assert case.summary["scheduler"]["preemptions"] == preemptions > 0
        return case

    case = witnessed(run)
    assert "--num-gpu-blocks-override" in first_finding(case.summary, "preemption")["advice"]
    assert case.summary["scheduler"]["max_kv_usage"] > 0.95
    frozen_ms = case.latency["inter_token"]["max_ms"]
    assert case.summary["inter_token"]["max_ms"] == pytest.approx(frozen_ms, rel=0.05)
    assert_why_names(case.folder, case.longest_gap, "preempted")
    case.assert_top_and_the_alerts_agree(tmp_path)


def test_too_low_a_max_num_seqs(server, tmp_path):
    case = witnessed(lambda attempt: Case(server, more_chats_than_seqs(("seqs", attempt))))
    assert "--max-num-seqs" in first_finding(case.summary, "queueing")["advice"]
    assert SEQS < case.summary["scheduler"]["max_waiting"] <= 3 * SEQS
    assert_why_names(case.folder, case.latest_first_token, "queued")
    case.assert_top_and_the_alerts_agree(tmp_path)


def test_a_busy_host(server, tmp_path):
    def run(attempt):
        with contextlib.ExitStack() as burning:
            burning.enter_context(burners_beside(server.pid_of(tp_rank=0)))
            return Case(server, chats(("busy", attempt), requests=1), then=burning.close)

    case = witnessed(run)
    first_finding(case.summary, "host_contention")
    assert_why_names(case.folder, case.longest_gap, "stalls")
    case.assert_top_and_the_alerts_agree(tmp_path)


def test_huge_prompts_that_hold_up_the_tokenizer(server, tmp_path):
    def send_huge(number):
        body = {"model": server.model, "prompt": f"{number} " + "many words " * 150_000}
        server.request("/v1/completions", body | {"truncate_prompt_tokens": 16, "max_tokens": 2})

    texts = [[Request(f"Chat {n}, turn {turn}", 8, 0.2) for turn in range(4)] for n in range(3)]
    with ThreadPoolExecutor(2) as pool:
        # After the second that a case waits.
        pool.submit(time.sleep, 1), pool.submit(time.sleep, 1)
        huge = pool.map(send_huge, range(6))
        case = Case(server, texts, then=lambda: list(huge))
    first_finding(case.summary, "api_server")
    request = engine_checks.why(case.folder, case.latest_first_token.id)
    assert (request["main_cause"], request["causes"][0]["kind"]) == ("other", "api_server")
    assert request["total_ms"] == pytest.approx(case.latest_first_token.total_ms, rel=0.1, abs=100)
    assert all("sent_us" in row for row in read_series(server.folder, layout.REQUESTS))
    case.assert_top_and_the_alerts_agree(tmp_path)


def test_a_stopped_worker(server, tmp_path):
    # On any host, the request must outlast the gauge's refresh, and be shorter than the stop.
    step_ms = median(server.client.stream(user("pace", 1, 12, 50)[0]).gaps_ms)
    tokens = min(2000, round(1000 * STOPPED_S / 4 / step_ms))
    since = engine_checks.moment()
    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(server.client.stream, user("stopped", 1, 12, tokens)[0])
        until(lambda: server.metric("vllm_probe_requests", state="running"), 10, "request")
        with stopped(server.pid_of(tp_rank=0)):
            time.sleep(STOPPED_S)
            copy = server.copy_folder(tmp_path)
            views = [probe_command("top", source).stdout for source in (server.url, server.folder)]
        reply = streaming.result()
    first_finding(probe_json("summary", copy), "stuck")
    for view in views:
        assert "stuck" in view.lower(), view
    time.sleep(engine_checks.SAVED_S)
    after = probe_json("summary", server.folder, "--since", since)
    first_finding(after, "gap")
    assert after["inter_token"]["max_ms"] == pytest.approx(max(reply.gaps_ms), rel=0.05)
    assert_why_names(server.folder, reply, "stalls")
    during = engine_checks.moment(reply.sent_unix_s + STOPPED_S / 2)
    (request,) = probe_json("why", server.folder, "--at", during)["requests"]
    assert request["main_cause"] == "stalls"


def test_the_servers_ledger_is_that_of_its_raw_rows(server):
    """Over every case so far. The rollups and the metrics are the server's own count."""
    Case.scrape(server)
    rollups = History([str(server.folder)]).select(Selection()).rollups
    with open_database() as database:
        raw = raw_reader(load(database, [server.folder]))
    saved = RollupReader(rollups, raw.flags)
    assert Answer.of(findings_of(saved)) == Answer.of(findings_of(raw))
    for kind in ("api_server", "gap", "host_contention", "preemption", "prefill_interference"):
        seconds = pytest.approx(raw.totals.of(kind).us / 1e6, rel=0.05, abs=0.5)
        assert saved.totals.of(kind).us / 1e6 == seconds, kind
        assert server.metric("vllm_probe_delay_seconds_total", cause=kind) == seconds, kind
    lives_us = sum(row["end_us"] for row in read_series(server.folder, layout.REQUESTS))
    assert raw.totals.request_us == pytest.approx(lives_us, rel=0.05)


def test_an_unknown_id_is_said_to_be_unknown(server):
    done = probe_command("why", server.folder, "--request", "cmpl-never-sent")
    assert done.returncode != 0
    assert done.stdout == ""


def test_no_id_prompt_or_token_is_in_any_file(server):
    token_ids = [48611, 47923, 46337, 45119]
    replies = server.client.run([[Request(token_ids, 4)], [Request(checks.MARKER, 4)]])
    chat = {"model": server.model, "messages": [{"role": "user", "content": checks.MARKER}]}
    server.request("/v1/chat/completions", chat | {"max_tokens": 4}, **{"X-Request-Id": "zqx-id"})
    # Enough requests to fill a file, which is then gzipped.
    server.complete([token_ids] * 600, tokens=1)
    until(lambda: any(server.folder.glob(f"{layout.REQUESTS}-*.gz")), 10, "gzipped file")
    assert engine_checks.why(server.folder, "chatcmpl-zqx-id")["total_ms"] > 0
    paths = [*server.directory.rglob("*"), *checks.shared_memory(server)]
    private = ["zqx-id", *(reply.x_request_id for reply in replies)]
    checks.assert_in_no_file(paths, *private, *checks.spellings(token_ids[:2]))


def test_the_counts_of_the_whole_launch_are_vllms(server):
    time.sleep(engine_checks.SAVED_S)
    engine_checks.assert_records_join_steps(server.folder)
    engine_checks.assert_counts_are_vllms(server)
    checks.assert_no_faults(server)
