import tracemalloc
from types import SimpleNamespace

import pytest

from vllm_probe.agent.groups import OTHER, GroupPoster, PostedGroups
from vllm_probe.agent.metrics.catalogue import MAX_VALUES
from vllm_probe.agent.segment import MAX_NAME_BYTES, Segment
from vllm_probe.formats.request import RequestRow
from vllm_probe.settings import SettingsError, load_settings


@pytest.fixture
def send():
    """Passes a request through one of two API servers to an engine, and gives its row."""
    members = [SimpleNamespace(segment=Segment.private()) for _ in range(2)]
    posters = [GroupPoster(each.segment.names, "x-tenant") for each in members]
    engine, sent = PostedGroups(lambda: members), [0]

    def send(value, server=0):
        sent[0] += 1
        headers = [(b"authorization", b"Bearer abc")] + [(b"x-tenant", value)] * bool(value)
        posters[server].post(sent[0] / 7, "/v1/completions", headers)
        engine.read()
        engine.fill_in(row := RequestRow("run", 0, "", 0, 0, 0, 0, 9, 0, ""), sent[0] / 7)
        return row

    return send


def test_a_row_gets_its_route_and_its_headers_value(send):
    assert (send(b"caf\xc3\xa9").route, send(b"caf\xc3\xa9").group) == ("/v1/completions", "café")
    assert send(None).group is None


def test_ten_thousand_values_take_no_more_room_than_a_hundred(send):
    names = {send(b"tenant-%d" % n, n % 2).group for n in range(100)}
    tracemalloc.start()
    names |= {send(b"tenant-%d" % n, n % 2).group for n in range(100, 10_000)}
    grown_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(names) == MAX_VALUES + 1
    assert {OTHER, "tenant-0", "tenant-1"} < names
    assert grown_bytes < 20_000


def test_a_value_is_cut_and_cleaned(send):
    assert len(send("é".encode() * 5000).group.encode()) <= MAX_NAME_BYTES
    assert send(b"a\x1b\x00\xff").group == "a??\ufffd"
    assert "PlantedToken" not in send(b"hf_" + b"PlantedToken" * 3).group


@pytest.mark.parametrize(
    "name",
    ["Authorization", "Proxy-Authorization", "Cookie", "X-API-Key", "x-amz-security-token", "a b"],
)
def test_a_header_with_credentials_is_refused(name, monkeypatch):
    monkeypatch.setenv("BI100_PROFILE_GROUP_HEADER", name)
    with pytest.raises(SettingsError, match="carries no credentials"):
        load_settings()


def test_a_headers_name_may_have_capitals(monkeypatch):
    monkeypatch.setenv("BI100_PROFILE_GROUP_HEADER", "X-Tenant")
    assert load_settings().group_header == "x-tenant"
