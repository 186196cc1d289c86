"""A fleet in the terminal: the verdict, each outlier's cause, and then the ranking."""

from vllm_probe.analysis.fleet import Fleet, Judged, Peers
from vllm_probe.analysis.render import terminal
from vllm_probe.wording import counted, milliseconds, percent_below, signed_percent, whole

_MAX_ROWS = 20
_MAX_NAMED, _MAX_FINDINGS = 5, 2
_REMARKS = {"more_prefill": "more prefill", "more_traffic": "more traffic"}


def show(result: Fleet) -> None:
    replicas = result.replicas
    outliers = [row for row in replicas if row.outlier]
    terminal.paragraph(result.verdict, "bold red" if outliers or result.failures else "bold")
    for failure in result.failures[:_MAX_NAMED]:
        terminal.say()
        terminal.line(failure.name, "bold")
        terminal.paragraph(failure.text, prefix="- ")
        terminal.paragraph(failure.advice, "bold", prefix="  ")
    for row in outliers:
        terminal.say()
        host = "" if row.host == row.name else f", on {row.host}"
        terminal.line(f"{row.name}{host}: {row.slowdown_percent:+.1f}%", "bold")
        for text in [*(cause.text for cause in row.causes), *row.traffic.values()]:
            terminal.paragraph(text, prefix="- ")
        terminal.paragraph(row.causes[0].advice, "bold", prefix="  ")
    found = [(row.finding, row) for row in replicas if row.finding and not row.outlier]
    for finding, row in sorted(found, key=lambda pair: -(pair[0].cost_s or 0))[:_MAX_FINDINGS]:
        terminal.say()
        terminal.line(row.name, "bold")
        terminal.paragraph(finding.text, prefix="- ")
        if row.slo and row.slo.are_missed and finding.kind != "slo":
            terminal.paragraph(row.slo.text, prefix="- ")
        terminal.paragraph(finding.advice or "", "bold", prefix="  ")
    if busy := [row for row in replicas if row.traffic and not row.outlier]:
        terminal.say()
        terminal.line(
            "Busier, which is no fault of the replica. Look at the load balancer.", "bold"
        )
        for row in busy[:_MAX_NAMED]:
            terminal.paragraph(" ".join([f"{row.name}:", *row.traffic.values()]), prefix="- ")
    for number, group in enumerate(result.groups):
        _show_group(group, [row for row in replicas if row.group == number])
        if group.text and group.text != result.verdict:
            terminal.paragraph(group.text)
    terminal.say()
    for note in result.notes:
        terminal.paragraph(note)


def _show_group(group: Peers, rows: list[Judged]) -> None:
    kind = [group.model or "an unknown model", group.card, f"TP={group.tp_size}"]
    kind += [f"PP={group.pp_size}"] * (group.pp_size > 1)
    cut = f"; the slowest {_MAX_ROWS}" * (len(rows) > _MAX_ROWS)
    has_targets = any(row.slo for row in rows)
    terminal.table(
        f"{counted(len(rows), 'replica')} of {', '.join(filter(None, kind))}{cut}",
        (
            "replica",
            "same batches",
            "±",
            "token gap p50 ms",
            "forwards",
            *["met"] * has_targets,
            "",
        ),
        [
            (
                row.name,
                *_slowdown(row),
                milliseconds(row.inter_token.p50_ms if row.inter_token else None),
                whole(row.forwards),
                *[_met(row)] * has_targets,
                "outlier" if row.outlier else ", ".join(_REMARKS[key] for key in row.traffic),
            )
            for row in rows[:_MAX_ROWS]
        ],
    )


def _met(row: Judged) -> str | None:
    share = row.slo.met_share if row.slo else None
    return None if share is None else percent_below(share)


def _slowdown(row: Judged) -> tuple[str | None, str | None]:
    if row.low_percent is None or row.high_percent is None:
        return None, None
    margin = (row.high_percent - row.low_percent) / 2
    return signed_percent(row.slowdown_percent), f"{margin:.1f}%"
