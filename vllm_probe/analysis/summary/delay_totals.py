"""Findings from running totals of delays, as the metrics and the rollups keep them."""

from dataclasses import dataclass, field, replace

from vllm_probe.analysis import advice
from vllm_probe.causes.finding import Finding
from vllm_probe.wording import QUEUE_LIMITS, counted, duration


@dataclass(frozen=True)
class DelayTotals:
    request_s: float
    # By the findings' kinds. `preemption` is all waiting for the KV cache.
    costs_s: dict[str, float]
    preemptions: float
    # By what kept the waiting requests out.
    queued_s: dict[str, float]
    throttled: bool
    # How many requests ran and how many wanted to, and the KV cache's use, if these are known.
    running: float | None = None
    demand: float | None = None
    kv_usage: float | None = None
    # The usual size of a prefill that held others up.
    prefill_tokens: float | None = None
    # By kind, the longest that it kept a stream from its next token.
    longest_s: dict[str, float] = field(default_factory=dict)
    # Whether a process was seen not to run.
    suspended: bool = False

    def costs_by_finding(self) -> dict[str, float]:
        """As with raw rows, a wait for the KV cache is preemption only if there was any."""
        if self.preemptions:
            return self.costs_s
        queueing_s = self.costs_s["queueing"] + self.costs_s["preemption"]
        return self.costs_s | {"queueing": queueing_s, "preemption": 0}

    def findings(self, flags: advice.Flags) -> list[Finding]:
        """The most costly first."""
        found = []
        for kind, cost_s in sorted(self.costs_by_finding().items(), key=lambda pair: -pair[1]):
            longest_s = self.longest_s.get(kind, 0)
            if self.request_s and advice.is_finding(kind, cost_s, self.request_s, longest_s):
                finding, share = self._describe(kind, flags), min(1, cost_s / self.request_s)
                text = f"{finding.text} That cost about {share:.0%} of their time."
                if longest_s >= advice.FREEZE_S:
                    text += f" The longest wait was at least {duration(1000 * longest_s)}."
                found.append(replace(finding, text=text, cost_s=cost_s))
        return found

    def _describe(self, kind: str, flags: advice.Flags) -> Finding:
        if kind == "prefill_interference":
            text = "Decoding requests waited for other requests' prefills."
            change = advice.prefill_interference(flags, self.prefill_tokens)
        elif kind == "preemption":
            preemptions = counted(self.preemptions, "preemption")
            text = f"Requests waited for room in the KV cache, after {preemptions}."
            change = advice.preemption(flags, self.running, self.demand)
        elif kind == "queueing":
            limit = max(self.queued_s, key=lambda name: self.queued_s[name], default="other")
            text = f"Requests waited for {QUEUE_LIMITS.get(limit, QUEUE_LIMITS['other'])}."
            change = advice.queueing(flags, limit, self.demand, self.kv_usage, self.running)
        elif kind == "host_contention":
            text = "Requests slowed while the worker waited for a CPU."
            change = advice.host_contention(self.throttled)
        elif kind == "stalls":
            text = "Tokens that the engine had ready waited in the API server."
            change = advice.api_server()
        else:
            text, change = "Requests got no token during a pause.", advice.gap(self.suspended)
        return Finding(kind, text, advice=change)
