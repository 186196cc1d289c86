"""The totals that an engine's load comes to, for the same causes as judge the probe's own rows."""

from collections.abc import Callable
from itertools import pairwise

from msgspec.structs import replace

from vllm_probe.analysis.vllm_stats.hits import count_fall
from vllm_probe.analysis.vllm_stats.limits import Waited
from vllm_probe.analysis.vllm_stats.load import Load, Sums, ratio
from vllm_probe.formats.totals import FREEZE_US, Totals
from vllm_probe.ledger import parts
from vllm_probe.ledger.evidence import ACCEPTED

# Below these means, a request only waited for a step to end, or for its own HTTP.
_LEAST_QUEUE_S, _LEAST_OUTSIDE_S = 0.05, 0.25
_FEW_PROMPT_TOKENS, _LEAST_CRAWL_S = 50, 30


class LoadReader:
    """A `Reader`. The time that counters hold of the queue goes to the limit that `seen` showed."""

    def __init__(
        self, load: Load, write_time: Callable[[int], object], seen: "LoadReader | None" = None
    ) -> None:
        self.load, self.write_time, sums = load, write_time, load.sums
        self.flags = load.flags
        self.guessed_seqs = None if load.flags.max_num_seqs else load.limits.guess_seqs()
        if seqs := self.guessed_seqs or (seen and seen.guessed_seqs):
            self.guessed_seqs, self.flags = seqs, replace(load.flags, max_num_seqs=seqs)
        self.waited = load.limits.by_limit(self.flags.max_num_seqs)
        self.totals = totals = Totals(preemptions=round(sums.get("preemptions", 0)))
        totals.unseen = {"prefix_cache", "speculation", "preemption"}
        for limit, waited in self.waited.items():
            totals[parts.queued_for(limit)].merge(waited.cost)
        self._add_counted_queue(sums, seen.waited if seen else self.waited)
        _add_unexplained(totals, sums)
        whole_s = sums.get("running", 0) + sums.get("waiting", 0)
        whole_s = max(whole_s, sums.get("request_s", 0))
        totals[parts.DECODE].add(max(0, 1e6 * whole_s - totals.request_us))
        for name in ("requests", "output_tokens", "drafted_tokens", "accepted_tokens"):
            totals.count(name, sums.get(name, 0))
        totals.count("drafting_streams", sums.get("drafts", 0))
        for position, name in enumerate(ACCEPTED):
            totals.count(name, sums.get(f"accepted_at_{position}", 0))
        count_fall(totals, load)

    def _add_counted_queue(self, sums: Sums, seen: dict[str, Waited]) -> None:
        """Readings miss the waits between them, and vLLM's histogram of the queue does not."""
        totals, queue_s = self.totals, sums.get("queue_s", 0)
        requests = max(1, sums.get("requests") or sums.get("first_tokens", 0))
        if queue_s < _LEAST_QUEUE_S * requests or queue_s <= totals.request_us / 1e6:
            return
        limit = max(seen, key=lambda name: seen[name].cost.us, default="unseen")
        if limit not in self.waited and totals.preemptions >= max(1, 0.01 * requests):
            limit = "kv_cache"
        cost = totals[parts.queued_for(limit)]
        state = {name: mean for name in cost.weighted if (mean := cost.mean(name)) is not None}
        cost.add(1e6 * queue_s - totals.request_us, **state)


def _add_unexplained(totals: Totals, sums: Sums) -> None:
    """The histograms show these two kinds of delay, and not their causes."""
    if "inference_s" in sums:
        outside_s = sums.get("request_s", 0) - sums.get("queue_s", 0) - sums["inference_s"]
        if outside_s >= _LEAST_OUTSIDE_S * sums.get("requests", 0) > 0:
            totals[parts.OUTSIDE_ENGINE].add(1e6 * outside_s)
    if not totals.preemptions:
        edges = buckets(sums, "inter_token")
        for (low_s, below), (_, up_to) in pairwise(edges):
            if 1e6 * low_s >= FREEZE_US and up_to > below:
                totals[parts.LONG_GAPS].add(1e6 * low_s * (up_to - below))
    # A log has only the mean. Long prompts would explain that.
    each_s, prompts = (ratio(sums, name, "output_tokens") for name in ("running", "prompt_tokens"))
    is_plain = "inter_tokens" not in sums and (prompts or 0) < _FEW_PROMPT_TOKENS
    if is_plain and sums.get("seconds", 0) >= _LEAST_CRAWL_S and 1e6 * (each_s or 0) >= FREEZE_US:
        totals[parts.LONG_GAPS].add(1e6 * sums["running"] * (1 - 1 / (each_s or 1)))


def buckets(sums: Sums, histogram: str) -> list[tuple[float, float]]:
    """Each edge in seconds, with the number of values up to it."""
    pairs = (name.partition("/") for name in sums)
    return sorted(
        (float(le), sums[f"{own}/{le}"]) for own, _, le in pairs if le and own == histogram
    )
