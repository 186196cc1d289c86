"""Writes the alerts for the targets and the causes of slow requests, and the manual's causes.

Run it after changing vllm_probe/causes or MET_SHARE. A test fails until that is done.
"""

import re
from pathlib import Path

from vllm_probe.causes import CAUSES
from vllm_probe.formats.slo import ENOUGH_REQUESTS, MET_SHARE

ROOT = Path(__file__).parents[1]
_SHARE = "vllm_probe:delay_share:rate5m"
_BURN = "vllm_probe:slo_burn_rate"
_MET = "vllm_probe:slo_met:5m"
_UNLESS_MET = f"unless on (job, instance) {_MET}"
# A name, a severity, a burn rate, the long and the short window, and how long it must hold.
_BURN_ALERTS = (
    ("VllmTargetsFastBurn", "critical", 6, "1h", "5m", "5m"),
    ("VllmTargetsSlowBurn", "warning", 1, "6h", "30m", "15m"),
)
_FLAG = (
    '{{ with printf "vllm_probe_advice_info{job=%q,instance=%q,dp_rank=%q,cause=%q} '
    f'{_UNLESS_MET}" $labels.job '
    "$labels.instance $labels.dp_rank $labels.cause | query }} The flag is "
    "{{ (first .).Labels.flag }}, untested.{{ end }} `vllm-probe summary --since 10m` has the "
    "evidence, and tests the change."
)


def _alert(name, expr, wait, summary, cure):
    return f"""
      - alert: {name}
        expr: {expr}
        for: {wait}
        labels:
          severity: warning
        annotations:
          summary: "{{{{ $labels.instance }}}}: {summary}"
          description: >-
            {cure}.{_FLAG}
"""


def _count(name, window):
    """Over a server's engines."""
    return f"sum without (dp_rank, cause) (increase(vllm_probe_slo_{name}_total[{window}]))"


def _burn_rate(window):
    return f"""
      - record: {_BURN}:{window}
        expr: |
          round(
            {_count("missed", window)}
            / ({_count("requests", window)} > 0)
            / {1 - MET_SHARE:g}, 0.0001
          )
"""


def _burn_alert(name, severity, rate, long, short, wait):
    # The cause is not a label, because an alert starts afresh when a label changes.
    cause = (
        '{{ with printf "topk(1, sum by (cause) (increase(vllm_probe_slo_missed_total'
        f'{{job=%q,instance=%q}}[{short}])))" $labels.job $labels.instance | query }}}}'
        "The most frequent cause is `{{ (first .).Labels.cause }}`. {{ end }}"
    )
    share = f"{rate * (1 - MET_SHARE):.0%}"
    return f"""
      - alert: {name}
        expr: |
          {_BURN}:{long} > {rate}
          and {_BURN}:{short} > {rate}
          and {_count("missed", long)} >= {ENOUGH_REQUESTS}
        for: {wait}
        labels:
          severity: {severity}
        annotations:
          summary: "{{{{ $labels.instance }}}}: over {share} of the requests miss the targets."
          description: >-
            {cause}`vllm-probe summary --since {short}` has the evidence, and
            `vllm-probe plan` the flags or the replicas that would meet the targets.
"""


def targets():
    head = f"""\
      # A burn rate is the share of requests that missed the targets of BI100_PROFILE_SLO, over the
      # {1 - MET_SHARE:.0%} that may. The two windows of an alert are the SRE workbook's. Its rates
      # are for a far smaller budget, so these are lower.
"""
    windows = [window for alert in _BURN_ALERTS for window in alert[3:5]]
    met = f"""
      # While a server meets its targets, no cause alerts by its share and no flag is advised.
      - record: {_MET}
        expr: |
          {_count("requests", "5m")} >= {ENOUGH_REQUESTS}
          and {_BURN}:5m <= 1

"""
    each = [_burn_alert(*alert) for alert in _BURN_ALERTS]
    return "".join([head, "".join(map(_burn_rate, windows)).lstrip("\n"), *each, met])


def alerts():
    by_share = [cause for cause in CAUSES.values() if not cause.test]
    large = {cause.kind: f'{_SHARE}{{cause="{cause.kind}"}} > {cause.share}' for cause in by_share}
    froze = f"{_SHARE} > 0 and increase(vllm_probe_freezes_total[5m]) > 0"
    any_of = "\n            or ".join([*large.values(), f"({froze})"])
    first = f"""\
      # The finding that `summary` and `top` put first.
      - record: vllm_probe:first_finding:5m
        expr: |
          topk without (cause) (1,
            {any_of}
          )
"""
    each = [
        _alert(c.alert, f"{large[c.kind]} {_UNLESS_MET}", "5m", c.headline, c.cure)
        for c in by_share
    ]
    frozen = "a stream stopped for over a second, because of `{{ $labels.cause }}`."
    return "".join([first, *each, _alert("VllmStreamFroze", froze, "0m", frozen, "It is over")])


def table():
    rows = [
        f"| `{c.kind}` | {c.meaning} | {c.share:.0%} | {c.cure} | `{c.alert}` |\n"
        for c in CAUSES.values()
    ]
    return (
        "| `kind` | What happened | From | What to try | Alert |\n|---|---|---|---|---|\n"
        + "".join(rows)
    )


def written():
    """Each file, with the text between its two markers made afresh."""
    between = re.compile(
        r"(Written by scripts/write_causes\.py[^\n]*\n).*?^([^\n]*End of what)", re.S | re.M
    )
    for name, text in (("deploy/alerts.yaml", targets() + alerts()), ("docs/causes.md", table())):
        whole, count = between.subn(
            lambda m, text=text: m[1] + text + m[2], (ROOT / name).read_text()
        )
        assert count == 1, f"{name} has lost its markers"
        yield ROOT / name, whole


if __name__ == "__main__":
    for path, whole in written():
        path.write_text(whole)
