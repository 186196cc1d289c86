"""Where requests' time went, in the terminal."""

from collections.abc import Sequence

from vllm_probe.analysis.render import terminal
from vllm_probe.analysis.why import Answer, Request
from vllm_probe.ledger.request_parts import SUMS
from vllm_probe.wording import counted, duration, milliseconds, percent, whole

_MAX_LISTED = 20
_FINISHES = {"stop": "", "length": "", "abort": " It was aborted, or met a stop string."}


def show(result: Answer) -> None:
    requests = result.requests
    if moment := result.moment:
        saved = counted(len(requests), "saved request")
        title = f"At {moment.time}, with {saved} in flight:"
        terminal.paragraph(f"Around {moment.time}:" if moment.from_rollups else title, "bold")
        for text in [*(moment.steps or ["No step was under way."]), *moment.pauses]:
            terminal.paragraph(text, prefix="- ")
    if len(requests) > 1:
        _show_list(requests)
    if requests:
        if moment or len(requests) > 1:
            terminal.say()
        _show_request(requests[0], "The longest" if len(requests) > 1 else "The request")
    if result.notes:
        terminal.say()
    for note in result.notes:
        terminal.paragraph(note)


def _show_list(requests: list[Request]) -> None:
    cut = f" (the longest {_MAX_LISTED})" if len(requests) > _MAX_LISTED else ""
    terminal.table(
        f"{counted(len(requests), 'request')}{cut}",
        ("arrived (UTC)", "prompt", "output", "ms", "main cause"),
        [
            (
                request.arrived[11:-1],
                whole(request.prompt_tokens),
                whole(request.output_tokens),
                milliseconds(request.total_ms),
                request.mostly[0],
            )
            for request in requests[:_MAX_LISTED]
        ],
    )


def _show_request(request: Request, subject: str) -> None:
    parts, total_ms, (main, main_ms) = request.parts_ms, request.total_ms, request.mostly
    terminal.paragraph(
        f"{subject} took {duration(total_ms)}, and {duration(main_ms)} of that was spent on "
        f"{main}.",
        "bold",
    )
    text = (
        f"It arrived at {request.arrived} with {counted(request.prompt_tokens, 'token')} of prompt"
    )
    if request.output_tokens or request.first_token_ms is None:
        text += f", and got {counted(request.output_tokens, 'token')}"
    if request.output_tokens and request.first_token_ms is not None:
        text += f", the first after {duration(request.first_token_ms)}"
    ending = _FINISHES.get(request.finish, f" It ended with `{request.finish}`.")
    terminal.paragraph(f"{text}.{ending}")
    terminal.table(
        "",
        ("part", "ms", "share"),
        [
            (name, f"{parts[key]:,.1f}", percent(parts[key] / total_ms))
            for key, name in SUMS.items()
            if parts[key] >= 0.05
        ],
    )
    for cause in request.causes:
        zone = "" if cause.part in ("decode", "other") else " (times are UTC)"
        _show_sentences(f"Behind {SUMS[cause.part]}{zone}", cause.evidence)
        if cause.advice:
            terminal.paragraph(cause.advice, "bold")
    _show_sentences("Meanwhile", request.pauses)


def _show_sentences(title: str, sentences: Sequence[str]) -> None:
    if sentences:
        terminal.say()
        terminal.line(title, "bold")
    for text in sentences:
        terminal.paragraph(text, prefix="- ")
