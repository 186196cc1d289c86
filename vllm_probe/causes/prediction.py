"""What users feel, as a recording shows it or as a replay predicts it."""

from collections.abc import Sequence

from msgspec import Struct

from vllm_probe.wording import duration, percent_below

# The names of the times among `Figures.values`.
TIME_NAMES = (
    "first token, p50",
    "first token, p99",
    "between tokens, mean",
    "between tokens, p99",
    "between tokens, longest",
    "whole request, mean",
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
        """The two times that gain most, and the one that loses most.

        A change counts only as far as it shows against both, so that the replay's error is not one.
        """
        changes = []
        for name, *before, after, low, high in zip(
            TIME_NAMES, *(f.values for f in (recorded, replayed, self, self.low, self.high)),
            strict=False,
        ):  # fmt: skip
            text = f"{name} from {duration(before[0])} to {duration(after)}"
            text += f" ({duration(low)} to {duration(high)})"
            if min(before) > 0:
                changes.append((after / min(before), after / max(before), text))
        shown = [text for ratio, _, text in sorted(changes)[:2] if ratio < 1 / _NOTABLE_RATIO]
        losses = sorted(((ratio, text) for _, ratio, text in changes), reverse=True)
        worse = [text for ratio, text in losses[: 1 if shown else 2] if ratio > _NOTABLE_RATIO]
        shown += [f"but {text}" for text in worse] if shown else worse
        if self.met_share is not None:
            shares = (
                percent_below(f.met_share or 0) for f in (recorded, self, self.low, self.high)
            )
            shown.insert(0, "requests within the targets from {} to {} ({} to {})".format(*shares))
        return "; ".join(shown) or "no time changes by more than a tenth"
