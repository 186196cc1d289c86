"""Which latency targets a run is judged by."""

from contextlib import suppress

from vllm_probe.analysis.read.paths import Inputs, read_launch
from vllm_probe.formats.slo import Slo, parse_slo


def slo_of(inputs: Inputs, given: Slo | None) -> Slo | None:
    """Those that were given, or else those that the newest launch was started with."""
    launch = next(filter(None, map(read_launch, reversed(inputs.folders))), None)
    if given or not launch:
        return given
    with suppress(ValueError):
        return parse_slo(str(launch.settings.get("BI100_PROFILE_SLO")))
    return None
