"""What users feel, as a recording shows it or as a replay predicts it."""

from collections.abc import Sequence

from msgspec import Struct

from vllm_probe.wording import duration, percent_below

# The names of the times among `Figures.values`.
TIME_NAMES = (
    "first-token p50",
    "first-token p99",
    "mean time between tokens",
    "p99 time between tokens",
    "longest time between tokens",
    "mean request time",
)
# A smaller change of a time is not worth a mention.
_NOTABLE_RATIO = 1.1


class FirstToken(Struct, frozen=True):
    p50_ms: float
    p99_ms: float


class InterToken(Struct, frozen=True):
    mean_ms: float
    p99_ms: float
    max_ms: float


class Figures(Struct, frozen=True):
    first_token: FirstToken
    inter_token: InterToken
    request_mean_ms: float
    output_tokens_per_s: float
    # None without targets.
    met_share: float | None

    @classmethod
    def of(cls, values: Sequence[float], met_share: float | None) -> "Figures":
        p50, p99, mean, gap_p99, longest, request, per_s = (round(each, 3) for each in values)
        waits = FirstToken(p50, p99), InterToken(mean, gap_p99, longest)
        return cls(*waits, request, per_s, met_share and round(met_share, 4))

    @property
    def values(self) -> tuple[float, ...]:
        first, gaps = self.first_token, self.inter_token
        waits = first.p50_ms, first.p99_ms, gaps.mean_ms, gaps.p99_ms, gaps.max_ms
        return *waits, self.request_mean_ms, self.output_tokens_per_s


class Prediction(Figures, frozen=True):
    """Each figure is expected between its `low` and its `high`."""

    low: Figures
    high: Figures

    def describe(self, recorded: Figures, replayed: Figures) -> str:
        """Such as "the first-token p99 falls from 2.10 s to 310 ms (270 to 390 ms)".

        It names the time that changes most, and the one that changes most the other way. A change
        counts only as far as it shows against both of the others, so the replay's error is not one.
        """
        falls, rises = [], []
        columns = (figures.values for figures in (recorded, replayed, self, self.low, self.high))
        for name, *before, after, low, high in zip(TIME_NAMES, *columns, strict=False):
            change = f"from {duration(before[0])} to {duration(after)} ({_span(low, high)})"
            if after * _NOTABLE_RATIO < min(before):
                falls.append((after / min(before), f"the {name} falls {change}"))
            elif after > _NOTABLE_RATIO * max(before) > 0:
                rises.append((max(before) / after, f"the {name} rises {change}"))
        largest = sorted(min(each) for each in (falls, rises) if each)
        text = ", but ".join(text for _, text in largest) or "no time changes by more than a tenth"
        if self.met_share is None:
            return text
        shares = (percent_below(f.met_share or 0) for f in (recorded, self, self.low, self.high))
        return "the share within the targets goes from {} to {} ({} to {}): ".format(*shares) + text


def _span(low_ms: float, high_ms: float) -> str:
    low, high = duration(low_ms), duration(high_ms)
    return f"{low.split()[0] if low.split()[1] == high.split()[1] else low} to {high}"
