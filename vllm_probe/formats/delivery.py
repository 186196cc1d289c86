"""One step's tokens that an API server handed on late. docs/formats.md explains each key."""

import msgspec

from vllm_probe.formats.record import Count


class Delivery(msgspec.Struct, omit_defaults=True, gc=False):
    run: str
    dp_rank: Count
    # When the engine had the tokens ready: on the API server's wall clock, and on the engine's
    # monotonic one.
    time_unix_us: int
    monotonic_us: int
    # From then until the API server had written them to its clients.
    late_us: Count
    # The same for the engine's step before. What streams waited beyond the engine's own time
    # between tokens is the difference.
    previous_late_us: Count
    # The requests that got something from this API server.
    outputs: Count
    # The event loop's time in turning them into text.
    detokenize_us: Count = 0

    @property
    def added_us(self) -> int:
        return self.late_us - self.previous_late_us
