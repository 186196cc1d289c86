"""`vllm-probe fleet`."""

import msgspec

from vllm_probe.cli import console, reading


def fleet(
    paths: reading.Sources,
    since: reading.Since = None,
    until: reading.Until = None,
    label: reading.Labels = None,
    slo: reading.Targets = None,
    as_json: console.AsJson = False,
) -> None:
    """Rank replicas on batches of the same size, and name one that is slow, with its cause.

    Without --since or --until, it takes each replica's last hour.
    """
    from vllm_probe.analysis.fleet import judge_fleet
    from vllm_probe.analysis.read.selection import Selection
    from vllm_probe.analysis.render.fleet import show
    from vllm_probe.analysis.render.vllm_stats import show_fleet
    from vllm_probe.analysis.vllm_stats import fleet as stats_fleet

    selection = Selection(since=since, until=until)
    paths = reading.rereadable(paths)
    if stats := reading.statistics(paths, selection, label, slo, apart=True):
        judged = stats_fleet.judge_fleet(stats)
        if as_json:
            console.print_json(judged.as_json())
        else:
            show_fleet(judged)
        return
    notes = [] if selection.has_times else ["This is each replica's last hour; see --since."]
    with console.input_errors(), reading.progress_bar() as progress:
        result = judge_fleet(paths, selection, notes, progress, reading.targets(slo))
    if as_json:
        console.print_json(msgspec.to_builtins(result))
    else:
        show(result)
