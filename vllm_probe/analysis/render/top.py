"""One screen of `top`: the present finding, and then a line for each engine."""

import math
from collections.abc import Iterator

from vllm_probe.analysis.render import terminal
from vllm_probe.analysis.summary import headline, urgency
from vllm_probe.analysis.top import Engine
from vllm_probe.analysis.top.row import Row
from vllm_probe.wording import whole

# A line's text, and its rich style.
Line = tuple[str, str | None]

_COLUMNS = ("run", "wait", "KV", "hits", "tok/s", "p50", "p99", "first", "preempt", "over")
_WIDTHS = (4, 5, 4, 4, 6, 6, 6, 6, 7, 5)
_KEY = "p50 and p99 are between tokens, and first is the p99 to the first token, in ms."
_POOLING_KEY = "tok/s counts input tokens, and first is the p99 to a request's result, in ms."
_WITHOUT_THE_PROBE = (
    "vLLM's own statistics cannot show what makes a step slow. Serve with BI100_PROFILE=1 for that."
)
_MAX_OTHERS = 5


def screen(engines: list[Engine], width: int) -> list[Line]:
    lines = [
        (part, style)
        for text, style in (*_verdict(engines), *_targets(engines))
        for part in terminal.wrap(_one_line(text), width) or [""]
    ]
    name_width = max(8, width - sum(_WIDTHS) - len(_WIDTHS))
    name_width = min(name_width, max(len("server"), *(len(_one_line(e.name)) for e in engines)))
    lines += [("", None), (_row("server", _COLUMNS, name_width), "bold")]
    for engine in engines:
        cells = [cell or "-" for cell in _cells(engine.row)]
        lines.append((_row(engine.name, cells, name_width), "red" if engine.findings else None))
    keys = dict.fromkeys(_POOLING_KEY if engine.is_pooling else _KEY for engine in engines)
    notes = [*keys, *(f"{engine.name} {engine.note}." for engine in engines if engine.note)]
    notes += [_WITHOUT_THE_PROBE] * any(not engine.has_probe for engine in engines)
    lines.append(("", None))
    return lines + [
        (part, "dim") for note in notes for part in terminal.wrap(_one_line(note), width)
    ]


def _one_line(text: str) -> str:
    return " ".join(terminal.printable(text).split())


def _verdict(engines: list[Engine]) -> Iterator[Line]:
    found = [(engine, finding) for engine in engines for finding in engine.findings]
    found.sort(key=lambda pair: urgency(pair[1]))
    several = len(engines) > 1
    if unread := sum(engine.row is None for engine in engines):
        subject = f"{unread} of {len(engines)} servers" if several else "The server"
        yield f"{subject} cannot be read.", "bold red"
    for number, (engine, finding) in enumerate(found[: 1 + _MAX_OTHERS]):
        verdict = f"{engine.name}: " * several + headline(finding)
        if number:
            yield f"Also: {verdict}", None
        else:
            yield from (
                (verdict, "bold red"),
                (finding.text, None),
                (finding.advice or "", "bold"),
            )
    if found or unread:
        return
    if not all(engine.has_probe and not engine.note for engine in engines):
        yield "No problem shows, but see the note below.", "bold"
    elif all(engine.met and engine.met.are_met for engine in engines):
        yield "Healthy: the targets are met, so no restart is needed.", "bold green"
    elif any(engine.row and engine.row.had_work for engine in engines):
        yield "Healthy: nothing holds tokens up for long.", "bold green"
    else:
        yield "Idle: no request has been served in this period.", "bold"


def _targets(engines: list[Engine]) -> Iterator[Line]:
    """Of several engines, the one that meets them least."""
    judged = [(each.met, each) for each in engines if each.met and each.met.requests]
    for met, engine in sorted(judged, key=lambda pair: pair[0].met_share or 0)[:1]:
        if all(finding.kind != "slo" for finding in engine.findings):
            yield f"Lowest, on {engine.name}: " * (len(engines) > 1) + met.text, None


def _row(name: str, cells: tuple[str, ...] | list[str], name_width: int) -> str:
    name = _one_line(name)
    # The end of a path or an address is what tells servers apart.
    name = name if len(name) <= name_width else f"…{name[1 - name_width :]}"
    return " ".join([name.ljust(name_width), *map(str.rjust, cells, _WIDTHS)])


def _cells(row: Row | None) -> list[str | None]:
    if row is None:
        return [None] * len(_COLUMNS)
    return [
        whole(row.running),
        whole(row.waiting),
        *(None if share is None else f"{share:.0%}" for share in (row.kv_usage, row.hit_share)),
        whole(row.tokens_per_s),
        *map(_in_ms, row.waits_s),
        whole(row.preemptions),
        "all" if row.seconds is None else f"{row.seconds:.0f} s",
    ]


def _in_ms(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return f"{1000 * seconds:,.{int(seconds < 0.1)}f}" if math.isfinite(seconds) else "long"
