"""`vllm-probe explain`."""

from contextlib import suppress

from vllm_probe.analysis.render.terminal import paragraph
from vllm_probe.cli.console import AsJson, Paths, input_errors, print_json
from vllm_probe.cli.reading import progress_bar, rereadable


def explain(paths: Paths, as_json: AsJson = False) -> None:
    """Name the first cause of a failure, from a launch folder, a crash bundle or any vLLM log."""
    from vllm_probe.analysis import explain as analysis
    from vllm_probe.analysis.explain.text import lines

    paths = rereadable(paths)
    with input_errors(), progress_bar() as progress:
        explanation = analysis.explain(paths, progress)
    pointer = [] if explanation.verdict.finding else _pointer_to_summary(paths)
    if as_json:
        result = explanation.as_json()
        print_json(result | {"advice": [*pointer, *result["advice"]]})
    else:
        first, *others = lines(explanation)
        for text, style, prefix in [first, *((each, "bold", "") for each in pointer), *others]:
            paragraph(text, style, prefix)


def _pointer_to_summary(paths: list[str]) -> list[str]:
    from vllm_probe.analysis.read.errors import InputError
    from vllm_probe.analysis.read.selection import Selection
    from vllm_probe.analysis.vllm_stats.sources import read_source
    from vllm_probe.analysis.vllm_stats.summary import summarize

    with suppress(InputError):
        if (source := read_source(paths, Selection())) and (summary := summarize(source)).problems:
            return [
                f"Its load shows a problem, so run `vllm-probe summary` on it. {summary.verdict}"
            ]
    return []
