"""Which latency targets a run is judged by."""

from vllm_probe.analysis.read.paths import Inputs, read_launch
from vllm_probe.causes.flags import Flags
from vllm_probe.formats.slo import Slo


def slo_of(inputs: Inputs, given: Slo | None) -> Slo | None:
    """Those that were given, or else those that the newest launch was started with."""
    launch = next(filter(None, map(read_launch, reversed(inputs.folders))), None)
    return given or Flags.of_launch(launch).targets
