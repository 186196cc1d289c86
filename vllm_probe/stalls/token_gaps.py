"""A running estimate of why streams waited longer for a token than a decode step takes.

The metrics and the rollups use it. A report on raw rows works the causes out afresh, where it can
compare each step with those after it too.
"""

from typing import NamedTuple

from vllm_probe.formats.scheduler import SchedulerStep
from vllm_probe.ledger.slow_rule import DEFAULT_THRESHOLD_S, TIMES_TYPICAL, slow_from_s

_THRESHOLD_US = DEFAULT_THRESHOLD_S * 1e6
# How far the usual time of a decode step follows each new one.
_FOLLOW = 0.25


class LongGap(NamedTuple):
    step: SchedulerStep
    # `prefill`, or `gap` for a pause.
    cause: str
    extra_us: float
    prefill_tokens: int = 0


class TokenGaps:
    def __init__(self) -> None:
        self._usual_us = 0.0
        # The latest step. It is judged with the next, which may have caused its delay.
        self._last: SchedulerStep | None = None

    def judge(self, steps: list[SchedulerStep]) -> list[LongGap]:
        usual_us, step, found = self._usual_us, self._last, []
        for following in steps:
            if step and step.streams:
                extra_us = step.token_gap_us - usual_us
                # The host may run the next step's model before it hands on this one's tokens.
                overlaps = following.monotonic_us < step.monotonic_us + step.elapsed_us
                if tokens := step.prefill_tokens + overlaps * following.prefill_tokens:
                    # Every request needs a prefill, so one counts only if it made its step slow.
                    if 0 < TIMES_TYPICAL * usual_us <= step.token_gap_us:
                        # No token of a prompt costs more than a whole decode step.
                        if step.token_gap_us >= 1e6 * slow_from_s((1 + tokens) * usual_us / 1e6):
                            found.append(LongGap(step, "gap", extra_us))
                        else:
                            tokens = step.prefill_tokens or following.prefill_tokens
                            found.append(LongGap(step, "prefill", extra_us, tokens))
                elif not usual_us or extra_us < -usual_us / 2:
                    usual_us = step.token_gap_us
                elif extra_us >= _THRESHOLD_US and (
                    step.token_gap_us >= 1e6 * slow_from_s(usual_us / 1e6)
                ):
                    found.append(LongGap(step, "gap", extra_us))
                    # If steps stay this slow, they soon count as usual.
                    usual_us *= 1 + _FOLLOW
                else:
                    usual_us += _FOLLOW * extra_us
            step = following
        self._usual_us, self._last = usual_us, step
        return found

    def judge_last(self) -> list[LongGap]:
        """Judge the latest step without waiting for another."""
        found = self.judge([self._last]) if self._last else []
        self._last = None
        return found
