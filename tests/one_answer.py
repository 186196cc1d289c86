"""A first finding and its advised flag, and whether the alerts give the same."""

import re
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from tests.unit.deploy.test_deploy import evaluate, selector
from vllm_probe.causes import CAUSES

_ALERTED = re.compile(r"vllm_probe_(request_seconds|delay_seconds|freezes|advice)_(total|info)\{")


class Answer(NamedTuple):
    kind: str | None = None
    flag: str | None = None
    value: object = None

    @classmethod
    def of(cls, findings):
        changes = [(c.flag, c.value) for each in findings[:1] for c in each.changes[:1]]
        return cls(*[each.kind for each in findings[:1]], *(changes[0] if changes else ()))


def _series(text, instance):
    lines = "\n".join(filter(_ALERTED.match, text.decode().splitlines()))
    return {
        each.name + selector(job="vllm", instance=instance, **each.labels): each.value
        for family in text_string_to_metric_families(lines)
        for each in family.samples
    }


def assert_alerts_agree(cases, tmp_path):
    """A case is an answer, with /metrics before and after its load.

    Each becomes an instance in a real Prometheus, which serves that load again every minute. One
    with a finding is served ten times as often, since the alerts ignore a nearly idle server.
    """
    inputs, first, advised = [], {}, {}
    for instance, (answer, before, after) in enumerate(cases):
        earlier, times = _series(before, instance), 10 if answer.kind else 1
        for name, value in _series(after, instance).items():
            added = times * (value - earlier.get(name, 0))
            values = "1x12" if "_info{" in name else f"0+{added:f}x12"
            inputs.append({"series": name, "values": values})
        if answer.kind:
            first[selector(instance=instance, cause=answer.kind)] = 1
        # The engine cannot see the API server, so that alert names its one flag in its own text.
        if answer.flag and answer.flag not in CAUSES[answer.kind].cure:
            advised[selector(instance=instance, flag=answer.flag)] = 1
    firing = 'vllm_probe:first_finding:5m and on (instance, cause) ALERTS{alertstate="firing"}'
    flags = f'vllm_probe_advice_info{{cause!="api_server"}} and on (instance, cause) ({firing})'
    checks = [
        (11, f"count by (instance, cause) ({firing})", first),
        (11, f"count by (instance, flag) ({flags})", advised),
    ]
    evaluate(tmp_path, inputs, checks)
