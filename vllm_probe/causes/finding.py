"""What a report concludes, and the changes that it advises."""

from collections.abc import Sequence
from dataclasses import dataclass

from vllm_probe.causes.prediction import Prediction

UNTESTED = "Its effect is untested."

Setting = bool | int | float | str


@dataclass(frozen=True)
class Change:
    """One of vLLM's flags to set, or to leave out if `value` is False."""

    flag: str
    # Either is None if it is not known.
    now: Setting | None
    value: Setting | None
    price: str
    # What a replay says that it will do. None if it has not been tested.
    predicted: Prediction | None = None

    def undoes(self, other: "Change") -> bool:
        """Whether the two move one flag in opposite directions."""
        now, mine, theirs = self.now, self.value, other.value
        if self.flag == other.flag and type(now) is type(mine) is type(theirs) is int:
            return (mine > now) != (theirs > now)
        return False

    def __str__(self) -> str:
        """Such as `--max-num-seqs 8 (now 2)`."""
        text = (
            self.flag if self.value is None or self.value is True else f"{self.flag} {self.value}"
        )
        now = "on" if self.now is True else self.now or "off"
        return (self.flag if self.value is False else text) + f" (now {now})" * (
            self.now is not None
        )


@dataclass(frozen=True)
class Finding:
    kind: str
    text: str
    # False for a plain fact.
    problem: bool = True
    # Sentences that show it, with the time of day and the batch.
    evidence: Sequence[str] = ()
    advice: str | None = None
    # The requests' time that the cause cost, summed over the requests.
    cost_s: float | None = None
    # The flags that `advice` says to change together.
    changes: Sequence[Change] = ()
    # The verdict, if this finding comes first. Without one, `text` is.
    headline: str | None = None
