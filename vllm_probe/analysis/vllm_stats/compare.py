"""What changed between two sources, or two periods, of vLLM's own statistics."""

from dataclasses import dataclass
from typing import Any

from msgspec import to_builtins

from vllm_probe.analysis.summary import headline
from vllm_probe.analysis.summary.scheduler import FALL_IN_HITS
from vllm_probe.analysis.vllm_stats.summary import StatsSummary
from vllm_probe.causes.flags import option
from vllm_probe.formats.releases import FLAGS
from vllm_probe.wording import LATENCY_NAMES, duration, percent_change

_LEAST_WAITS = 10
_NAMED_PERCENT = 10


@dataclass(frozen=True)
class StatsComparison:
    base: StatsSummary
    new: StatsSummary

    @property
    def felt(self) -> list[dict[str, Any]]:
        """The means, the largest rise first. vLLM's buckets are too coarse to compare quantiles."""
        found: list[dict[str, Any]] = []
        for wait in ("inter_token", "first_token"):
            before, after = (getattr(side.figures, wait) for side in (self.base, self.new))
            if (
                before
                and after
                and min(before.count, after.count) >= _LEAST_WAITS
                and before.mean_ms
            ):
                means = {"base_ms": before.mean_ms, "new_ms": after.mean_ms}
                change = {"change_percent": percent_change(after.mean_ms, before.mean_ms)}
                found.append({"wait": wait, "statistic": "mean"} | means | change)
        return sorted(found, key=lambda each: -each["change_percent"])

    @property
    def differences(self) -> list[dict[str, object]]:
        """A flag that only one side knows is left out, unless both list their flags."""
        loads = [side.source.replicas[-1].load for side in (self.base, self.new)]
        base, new = (to_builtins(load.flags) for load in loads)
        are_listed = all(load.lists_flags for load in loads)
        return [
            {"kind": "flag", "name": name, "base": base.get(name), "new": new.get(name)}
            for name in (base | new if are_listed else [name for name in base if name in new])
            if base.get(name) != new.get(name) and (option(name) in FLAGS or name == "vllm_version")
        ]

    @property
    def verdict(self) -> str:
        sentences = []
        earlier, later = ({f.kind: f for f in side.problems} for side in (self.base, self.new))
        if begun := [found for kind, found in later.items() if kind not in earlier]:
            sentences.append(f"New: {headline(begun[0])}")
        elif later:
            sentences.append(f"In both: {headline(self.new.problems[0])}")
        elif earlier:
            sentences.append(f"Only in the base: {headline(self.base.problems[0])}")
        before, after = (side.figures.prefix_hit_share for side in (self.base, self.new))
        if before is not None and after is not None and before - after >= FALL_IN_HITS:
            sentences.append(f"The prefix cache's hits fell from {before:.0%} to {after:.0%}.")
        sentences += [
            f"The mean time {LATENCY_NAMES[each['wait']]} went from {duration(each['base_ms'])} "
            f"to {duration(each['new_ms'])}."
            for each in self.felt
            if abs(each["change_percent"]) >= _NAMED_PERCENT
        ]
        return (
            " ".join(sentences) or "No problem and no large change show in vLLM's own statistics."
        )

    def as_json(self) -> dict[str, Any]:
        sides = {
            name: side.as_json()
            | {"failures": [f.text for f in side.problems if f.kind == "crash"]}
            for name, side in (("base", self.base), ("new", self.new))
        }
        own = {"verdict": self.verdict, "felt": self.felt, "differences": self.differences}
        return own | {"comparable": False, "regressions": []} | sides
