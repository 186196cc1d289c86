"""One forward on one rank. docs/record.md explains each key."""

from typing import Literal

from pydantic import ConfigDict, Field

from vllm_probe.schema.base import Saved

Value = bool | int | str


class Region(Saved):
    count: int = Field(ge=1)
    total_ms: float = Field(ge=0)
    # Older tools wrote neither of these two.
    self_ms: float | None = Field(None, ge=0)
    host_ms: float | None = Field(None, ge=0)
    # Present only where the times were scaled up to `count` from this many timed calls.
    timed_count: int | None = Field(None, ge=1)


class Record(Saved):
    # Existing scripts reject a twelfth key.
    model_config = ConfigDict(extra="forbid")

    schema_name: Literal["bi100-profile-event-v1"] = Field(alias="schema")
    version: Literal[1]
    tp_rank: int = Field(ge=0, le=255)
    forward_index: int = Field(ge=0)
    metadata: dict[str, Value]
    regions: dict[str, Region]
    event_count: int
    model_forward_event_count: int
    counters: list[dict[str, Value]]
    host_model_start_to_flush_ms: float | None
    host_gap_since_previous_flush_ms: float | None
