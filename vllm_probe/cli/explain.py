"""`vllm-probe explain`."""

from typing import TYPE_CHECKING

from vllm_probe.cli.console import AsJson, Paths, input_errors, print_json, say

if TYPE_CHECKING:
    from vllm_probe.analysis.explain import Explanation

_MOST_LISTED = 10


def explain(paths: Paths, as_json: AsJson = False) -> None:
    """Name the first cause of a failure, from a launch folder, a crash bundle or any vLLM log."""
    from vllm_probe.analysis import explain as analysis

    with input_errors():
        explanation = analysis.explain(paths)
    if as_json:
        print_json(explanation.as_json())
    else:
        _show(explanation)


def _show(explanation: "Explanation") -> None:
    from vllm_probe.crash.death import signal_name

    verdict = explanation.verdict
    if cause := verdict.cause:
        where = f" in {cause.who}" if cause.who else " (rank unknown)"
        how = f", {signal_name(cause.signal)}" if cause.signal else ""
        say(f"First cause: {cause.kind}{where}{how}", "bold red")
        say(f"  {verdict.evidence}")
        say(f"  From {cause.source}", "dim")
    else:
        ending = f": {verdict.describe()}" if verdict.status != "unknown" else ""
        say(f"No evidence of a failure{ending}.", "bold")
    _section("Consequences", [finding.describe(200) for finding in verdict.consequences])
    _section("What to try", verdict.advice)
    _section("Notes", verdict.notes)
    say()
    newest = (
        " (the newest that failed)" if verdict.status == "failed" and explanation.others else ""
    )
    say(f"Read {explanation.launch}{newest}.", "dim")
    others = reversed(explanation.others)
    _section("Also read", [f"{other.name}: {other.verdict.describe()}" for other in others])


def _section(title: str, rows: list[str]) -> None:
    if not rows:
        return
    say()
    say(title, "bold")
    for row in rows[:_MOST_LISTED]:
        say("  - " + row.replace("\n", " "))
    if len(rows) > _MOST_LISTED:
        say(f"  and {len(rows) - _MOST_LISTED} more; --json has them all")
