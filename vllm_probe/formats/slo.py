"""Latency targets, with the names and the meaning of `vllm bench serve --goodput`."""

import math
import re
from typing import NamedTuple

# A server meets its targets if this share of its requests meets all of them.
MET_SHARE = 0.95
# Among fewer requests, one miss is already too many.
ENOUGH_REQUESTS = 20
_TARGET = re.compile(r"(ttft|tpot|e2el):(\d{1,9}(?:\.\d+)?)")


class Slo(NamedTuple):
    """In ms: to the first token, for each later token on average, and for the whole request."""

    ttft: float = math.inf
    tpot: float = math.inf
    e2el: float = math.inf

    @property
    def given(self) -> dict[str, float]:
        return {name: ms for name, ms in self._asdict().items() if ms < math.inf}

    def excess_us(
        self, first_token_us: float, total_us: float, output_tokens: int
    ) -> tuple[float, float, float]:
        """By how much a request went over each target. It meets them if none is above 0."""
        return (
            first_token_us - 1000 * self.ttft,
            total_us - first_token_us - 1000 * self.tpot * max(1, output_tokens - 1),
            total_us - 1000 * self.e2el,
        )

    def __str__(self) -> str:
        return ",".join(f"{name}:{ms:.10g}" for name, ms in self.given.items())


def parse_slo(text: str) -> Slo:
    """Raises ValueError, with what is wrong."""
    targets: dict[str, float] = {}
    for part in re.sub(r"\s*:\s*", ":", text.lower()).replace(",", " ").split() or [text]:
        if not (match := _TARGET.fullmatch(part)) or not float(match[2]):
            raise ValueError(f"{part!r} is not ttft, tpot or e2el with a time in ms above 0")
        if match[1] in targets:
            raise ValueError(f"{match[1]} is given twice")
        targets[match[1]] = float(match[2])
    return Slo(**targets)
