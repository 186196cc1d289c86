"""Stalls in the terminal."""

from vllm_probe.analysis.render import terminal
from vllm_probe.analysis.stalls import Stalls
from vllm_probe.analysis.stalls.places import Place

_STACKS_SHOWN = 3
_FRAMES_SHOWN = 12


def cells(place: Place) -> tuple[object, ...]:
    """The count, the total and the longest, as the page shows them too."""
    return place.count, f"{place.total_seconds:.3f}", f"{place.max_seconds:.3f}"


def show(stalls: Stalls) -> None:
    for text in stalls.missing:
        terminal.paragraph(text, "bold red")
    if not stalls.places:
        shows = " shows in what was saved" * bool(stalls.missing)
        terminal.say(f"No stall of {stalls.threshold_s:g} s or more{shows}.")
        return
    terminal.table(
        f"Stalls of {stalls.threshold_s:g} s or more",
        ("Name", "Place", "Kind", "Count", "Total s", "Longest s"),
        [(place.coroutine, place.where, place.kind, *cells(place)) for place in stalls.places],
    )
    for place in stalls.places:
        if place.explanation:
            terminal.say()
            terminal.paragraph(f"{place.explanation} `vllm-probe summary` says what to try.")
    for place in [place for place in stalls.places if len(place.stack) > 1][:_STACKS_SHOWN]:
        terminal.say()
        terminal.line(f"The longest at {place.where}, most recent call last", "bold")
        for frame in place.stack[-_FRAMES_SHOWN:]:
            terminal.line(f"  {frame}")
    if stalls.gated:
        terminal.say()
        offending = [place for place in stalls.places if place.offending]
        for place in offending:
            terminal.line(f"FAIL {place.coroutine} at {place.where}: {place.reason}.", "red")
        if not (offending or stalls.missing):
            terminal.say("The allowlist covers every stall.")
