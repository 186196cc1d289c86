"""Says what the probe is not recording: once in a node's log, in a metric, and in the folder."""

from dataclasses import dataclass
from functools import partial

from vllm_probe.agent.features import Feature
from vllm_probe.agent.outputs import Outputs
from vllm_probe.agent.peers import Peers
from vllm_probe.agent.state import StatePublisher
from vllm_probe.agent.thread import AgentThread
from vllm_probe.formats.state import BlindSpot, BlindSpotReason
from vllm_probe.redact.redactor import redact_secrets


class MissingError(AttributeError):
    """This vLLM lacks something that the probe needs. `text` says what is lost."""

    def __init__(self, text: str, no_records: bool) -> None:
        super().__init__(text)
        self.no_records = no_records


@dataclass(eq=False)
class BlindSpots:
    _peers: Peers
    _outputs: Outputs
    _state: StatePublisher
    _thread: AgentThread
    _feature: Feature

    def report(self, reason: BlindSpotReason, text: str, *, no_records: bool = True) -> None:
        """From any thread, without blocking. `no_records` is False if only a feature is lost."""
        spot = BlindSpot(reason=reason, text=text, no_records=no_records)
        self._thread.put(self._feature, partial(self._report, spot))

    def report_missing(self, error: MissingError) -> None:
        self.report("vllm_changed", str(error), no_records=error.no_records)

    def _report(self, spot: BlindSpot) -> None:
        # Several processes see that records are missing. The first is nearest to the cause.
        if self._peers.is_first_to_say("no records" if spot.no_records else spot.text):
            spot.text = redact_secrets(spot.text)
            self._outputs.log.warning(f"{spot.text} vLLM serves as usual.")
            self._outputs.counters.set("not_recording", (spot.reason,), 1)
            self._state.blind_spots.append(spot)
            self._state.publish_and_save()
