"""One thing that went wrong, and the verdict drawn from several."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from vllm_probe.crash.brief import one_line
from vllm_probe.crash.cures import advice_for
from vllm_probe.crash.diagnosis import Diagnosis
from vllm_probe.crash.facts import Settings
from vllm_probe.crash.origin import origin_of, spelled
from vllm_probe.crash.stages import STAGES, Stage
from vllm_probe.redact.redactor import redact_secrets
from vllm_probe.stacks import Frame

# `degraded`: something went wrong, and the server went on.
Status = Literal["failed", "degraded", "running", "stopped", "unknown"]
MAX_EVIDENCE = 2_000
JSON_KEYS = (
    "kind",
    "cause",
    "stage",
    "evidence",
    "who",
    "rank",
    "pp_rank",
    "dp_rank",
    "signal",
    "source",
    "raised_at",
    "frames",
    "package",
    "doing",
)
_FRAMES_KEPT = 4


@dataclass(frozen=True)
class Finding:
    kind: str
    evidence: str
    # Such as `rank 1, pid 90 on node-a`; empty when unknown.
    who: str = ""
    rank: int | None = None
    pp_rank: int | None = None
    dp_rank: int | None = None
    signal: int | None = None
    # The file, and for a log the line.
    source: str = ""
    stage: Stage | None = None
    # For an exception: `file:line in function: code`.
    raised_at: str | None = None
    # Its innermost frames, outermost first, the package that raised it, and what vLLM was doing.
    frames: tuple[str, ...] = ()
    package: str | None = None
    doing: str | None = None
    # From the table of causes, if it is there: its name, its sentence and its advice.
    cause: str | None = None
    meaning: str = ""
    advice: tuple[str, ...] = ()
    # Whether the cause was known by the error's own words, and not only by its kind.
    quotes_cause: bool = False

    def diagnosed(
        self,
        diagnosis: Diagnosis | None,
        stage: Stage | None,
        settings: Settings,
        frames: Sequence[Frame] = (),
        code: str = "",
    ) -> "Finding":
        """`frames` are those of the exception in `evidence`, and `code` is the line that raised."""
        # A bare assertion says nothing but its code.
        origin = origin_of(spelled(frames), f"{code} {self.evidence}")
        innermost = tuple(redact_secrets(str(frame)) for frame in frames[-_FRAMES_KEPT:])
        return replace(
            self,
            stage=stage,
            raised_at=": ".join(filter(None, [*innermost[-1:], redact_secrets(code)])) or None,
            frames=innermost,
            package=origin.package,
            doing=origin.doing,
            cause=diagnosis.cause.name if diagnosis else None,
            meaning=diagnosis.meaning() if diagnosis else "",
            advice=tuple(advice_for(diagnosis, self.kind, self.evidence, origin, settings)),
            quotes_cause=bool(diagnosis and diagnosis.text),
        )

    def as_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in JSON_KEYS}

    def describe(self, limit_bytes: int = 300) -> str:
        where = f" in {self.who}" if self.who else ""
        name = self.cause if self.kind == "other" and self.cause else self.kind
        return one_line(f"{name}{where}: {self.evidence}", limit_bytes)


@dataclass(frozen=True)
class Verdict:
    status: Status
    cause: Finding | None = None
    consequences: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The time of a launch folder's last heartbeat or state, in words.
    last_written: str | None = None
    # When the cause was saved. For a kill, which saves nothing, when the launch last wrote.
    unix_us: int | None = None
    # With no failure: a start that has not finished, or requests that were all refused.
    concern: Finding | None = None
    # Whether the server was ever ready to serve. None if the input does not show.
    ready: bool | None = None

    @property
    def kind(self) -> str | None:
        return self.cause.kind if self.cause else None

    @property
    def rank(self) -> int | None:
        return self.cause.rank if self.cause else None

    @property
    def finding(self) -> Finding | None:
        """What the verdict is about: its cause, or else its concern."""
        return self.cause or self.concern

    @property
    def evidence(self) -> str | None:
        finding = self.finding
        return one_line(" ".join(finding.evidence.splitlines()), 1_000) if finding else None

    @property
    def advice(self) -> list[str]:
        return list(self.finding.advice) if self.finding else []

    def describe(self) -> str:
        """The verdict in one line."""
        if self.concern and self.concern.kind == "unfinished" and self.concern.stage:
            return f"never became ready: it was {STAGES[self.concern.stage]}"
        if self.finding:
            return self.finding.describe()
        if self.status == "running":
            return f"was running when last written, at {self.last_written}"
        return "stopped normally" if self.status == "stopped" else "no evidence of a failure"
