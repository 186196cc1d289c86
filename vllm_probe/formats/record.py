"""The record of one forward on one rank. docs/formats.md explains each key.

The server encodes these classes, and the readers derive their columns from them. They are msgspec
structs because one is made for every forward.
"""

import re
from typing import Annotated, Literal

import msgspec

SCHEMA: Literal["bi100-profile-event-v1"] = "bi100-profile-event-v1"

Value = bool | int | str
Count = Annotated[int, msgspec.Meta(ge=0)]
# A sum over a batch, which 32 bits may not hold.
MAX_SUM = 10**15
Sum = Annotated[int, msgspec.Meta(ge=0, le=MAX_SUM)]
Calls = Annotated[int, msgspec.Meta(ge=1)]
Milliseconds = Annotated[float, msgspec.Meta(ge=0)]

_PER_LAYER = re.compile(r"L\d+\.")


def is_per_layer(region: str) -> bool:
    """Such as `L3.mlp`. These regions repeat others' time, and are part of no sum."""
    return bool(_PER_LAYER.match(region))


class Region(msgspec.Struct, omit_defaults=True, gc=False):
    count: Calls
    total_ms: Milliseconds
    # Older tools wrote neither of these two.
    self_ms: Milliseconds | None = None
    host_ms: Milliseconds | None = None
    # Present only where the times were scaled up to `count` from this many timed calls.
    timed_count: Calls | None = None


class Metadata(msgspec.Struct, omit_defaults=True, gc=False):
    """What an automatic record says of its forward. A fact that was not seen is left out."""

    run: str
    host: str
    pid: int
    pp_rank: Count
    dp_rank: Count
    step: int
    time_unix_us: int
    phase: str
    clock: str
    detail: bool
    # The same moment as `time_unix_us`, on a clock that is never set. Each host has its own.
    monotonic_us: int | None = None
    gc_us: Count | None = None
    requests: Count | None = None
    prefill_tokens: Count | None = None
    decode_tokens: Count | None = None
    context_len: Count | None = None
    graph: str | None = None
    padded_tokens: Count | None = None
    # Device time from the previous step's last event to this one's first.
    device_gap_us: Count | None = None
    # Device time from the end of `step.execute` to the start of `step.sample`.
    sample_gap_us: Count | None = None
    # On a GPU: its time from the start of `step.execute` to the start of `model.forward`.
    prepare_us: Count | None = None
    # The `step` of the scheduler's row for this batch.
    engine_step: int | None = None
    # On detail forwards: vLLM's estimates of this rank's arithmetic and memory traffic.
    attention_flops: int | None = None
    attention_bytes: int | None = None
    mlp_flops: int | None = None
    mlp_bytes: int | None = None
    step_flops: int | None = None
    step_bytes: int | None = None
    # As in `SchedulerStep`.
    decode_context: Sum | None = None
    prefill_attention: Sum | None = None
    # Estimates of what options and drafts added to sampling, and of the wait for a grammar's masks.
    sampling_us: Count | None = None
    masks_us: Count | None = None
    # The tokens of a data-parallel peer's batch, if that was far larger; and the time of the
    # forward before, if this engine only ran it to keep in step with such a peer.
    peer_tokens: Count | None = None
    peer_wait_us: Count | None = None


class Record(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """Existing scripts reject a twelfth key, so new facts go into `metadata` or a region."""

    schema: Literal["bi100-profile-event-v1"]
    version: Literal[1]
    tp_rank: Annotated[int, msgspec.Meta(ge=0, le=255)]
    forward_index: Count
    # A `Metadata`; a dict where `bi100_profile_flush` gave some or all of it.
    metadata: dict[str, Value]
    regions: dict[str, Region]
    event_count: int
    model_forward_event_count: int
    counters: list[dict[str, Value]]
    host_model_start_to_flush_ms: float | None
    host_gap_since_previous_flush_ms: float | None
