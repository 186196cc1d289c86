"""What becomes of a server's earlier starts, whose flags may have been put right since."""

from dataclasses import replace

from vllm_probe.analysis.summary import headline
from vllm_probe.analysis.vllm_stats.findings import judge
from vllm_probe.analysis.vllm_stats.replica import Source
from vllm_probe.causes.finding import Finding
from vllm_probe.wording import counted


def with_starts(source: Source, *, every: bool) -> Source:
    """With `every`, each start is judged. Otherwise the earlier ones are only mentioned."""
    if not source.earlier:
        return source
    last_s = max(each.load.last_s or 0 for each in source.earlier)
    when = f", the last at {source.write_time(round(1e6 * last_s))}" if last_s else ""
    text = f"{counted(len(source.earlier), 'engine')} stopped or started again{when}."
    advice = "If that was not planned, run `vllm-probe explain` on the log."
    if every:
        earlier = [
            replace(each, name=f"{each.name} until {source.write_time(round(1e6 * time_s))}")
            if (time_s := each.load.last_s)
            else replace(each, name=f"{each.name} earlier")
            for each in source.earlier
        ]
        source = replace(source, replicas=earlier + source.replicas)
    else:
        text += " Only --since takes in the time before that."
        problems = filter(None, (judge(each, source).problem for each in source.earlier))
        if worst := max(problems, key=lambda each: each.cost_s or 0, default=None):
            text += f" Then: {headline(worst)}"
    remark = Finding("restarts", text, problem=False, advice=advice)
    return replace(source, earlier=[], remarks=[*source.remarks, remark])
