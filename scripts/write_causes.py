"""Writes the alerts for the causes of slow requests, and the manual's table of them.

Run it after changing a file in vllm_probe/causes. A test fails until that is done.
"""

import re
from pathlib import Path

from vllm_probe.causes import CAUSES

ROOT = Path(__file__).parents[1]
_SHARE = "vllm_probe:delay_share:rate5m"
_FLAG = (
    '{{ with printf "vllm_probe_advice_info{job=%q,instance=%q,dp_rank=%q,cause=%q}" $labels.job '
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
    each = [_alert(c.alert, large[c.kind], "5m", c.headline, c.cure) for c in by_share]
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
    for name, text in (("deploy/alerts.yaml", alerts()), ("docs/causes.md", table())):
        whole, count = between.subn(
            lambda m, text=text: m[1] + text + m[2], (ROOT / name).read_text()
        )
        assert count == 1, f"{name} has lost its markers"
        yield ROOT / name, whole


if __name__ == "__main__":
    for path, whole in written():
        path.write_text(whole)
