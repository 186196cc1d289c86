"""The wrapper on the method through which the API server sends everything to an engine."""

import time
from types import SimpleNamespace

from tests.rig import ProbedWorker
from vllm_probe.adapters import outputs, table
from vllm_probe.agent.api_times import SENT, PostedTimes
from vllm_probe.timing.clocks import HostClock


def test_a_request_is_noted_as_sent_and_other_messages_pass_through(tmp_path):
    send = dict(outputs.WRAPPERS)[table.SEND_REQUEST](lambda client, kind, message: message)
    request = SimpleNamespace(arrival_time=time.time() - 2)
    with ProbedWorker(HostClock(), tmp_path) as worker:
        for message in (["an aborted request's id"], request):
            assert send(None, "kind", message=message) is message
        sent_us = PostedTimes(worker.agent.peers).get(request.arrival_time, SENT)
        assert 2e6 <= sent_us <= (time.time() - request.arrival_time) * 1e6
        assert worker.features_off() == []
