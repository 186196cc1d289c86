"""How long the server took to start, and what would shorten that."""

from msgspec import Struct

from vllm_probe.analysis.read.paths import Inputs, read_launch
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.causes.finding import Finding
from vllm_probe.formats.launch import Startup
from vllm_probe.wording import duration, listed, percent

NAMES = {
    # A log does not tell the next three apart.
    "set_up": "imports and set-up",
    "imports": "imports",
    "config": "reading the configuration",
    "devices": "setting up devices",
    "download": "downloading weights",
    "weights": "loading weights",
    "compile": "compiling",
    "kv_cache": "allocating the KV cache",
    "graphs": "capturing CUDA graphs",
    "warm_up": "warming up",
    "api_server": "setting up the API server",
    "other": "other work",
}
_KEEP = "on a volume that outlives the server"
_CURES = {
    "imports": "keep Python's packages on a local disk, with compiled bytecode",
    "set_up": "keep Python's packages on a local disk, and set HF_HUB_OFFLINE=1 once the model is "
    "cached",
    "config": "set HF_HUB_OFFLINE=1 once the model is cached, and keep VLLM_CACHE_ROOT " + _KEEP,
    "weights": "keep the weights on a faster local disk",
    "graphs": "capture fewer sizes of graph, which slows the batches left out",
    "warm_up": f"keep TRITON_CACHE_DIR and FlashInfer's cache {_KEEP}",
}
_SHOWN = 3
# A phase is worth shortening from this share.
_CURED_SHARE = 0.15


class StartupTimes(Struct):
    total_s: float
    phases_s: dict[str, float]
    weights_cached: bool | None
    compile_cached: bool | None
    advice: str | None

    def describe(self) -> str:
        largest = sorted(self.phases_s.items(), key=lambda each: -each[1])[:_SHOWN]
        phases = [f"{NAMES.get(phase, phase)} {duration(1000 * s)}" for phase, s in largest]
        return f"{duration(1000 * self.total_s)}, most of all {listed(phases)}"


class StartupData(Struct):
    startup: StartupTimes | None = None


def measure_startup(inputs: Inputs) -> StartupTimes | None:
    """Of the newest launch that saved it."""
    launches = [each for each in map(read_launch, inputs.folders) if each and each.startup]
    return _with_advice(max(launches, key=lambda e: e.created_at).startup if launches else None)


def _with_advice(saved: Startup | None) -> StartupTimes | None:
    if saved is None or not saved.total_s > 0:
        return None
    cures = dict(_CURES)
    if saved.weights_cached is not None:
        cures["download"] = (
            "set HF_HUB_OFFLINE=1" if saved.weights_cached else f"keep HF_HOME {_KEEP}"
        )
    if saved.compile_cached is False:
        cures["compile"] = f"keep VLLM_CACHE_ROOT {_KEEP}, or see in the log why it was not used"
    phase = max(cures, key=lambda phase: saved.phases_s.get(phase, 0))
    is_large = saved.phases_s.get(phase, 0) >= _CURED_SHARE * saved.total_s
    advice = f"To spend less on {NAMES[phase]}, {cures[phase]}." if is_large else None
    return StartupTimes(
        saved.total_s, saved.phases_s, saved.weights_cached, saved.compile_cached, advice
    )


def section(inputs: Inputs) -> Section[StartupData]:
    return _section(measure_startup(inputs))


def describe(saved: Startup | None) -> Section[StartupData]:
    return _section(_with_advice(saved))


def _section(times: StartupTimes | None) -> Section[StartupData]:
    if times is None:
        return Section(StartupData())
    rows = [
        (name, f"{seconds:,.1f}", percent(seconds / times.total_s))
        for phase, name in NAMES.items()
        if (seconds := times.phases_s.get(phase, 0)) >= 0.05
    ]
    caches = {"weights": times.weights_cached, "compiled code": times.compile_cached}
    lines = [
        f"The cache of {name} was {'hit' if hit else 'missed'}."
        for name, hit in caches.items()
        if hit is not None
    ]
    return Section(
        StartupData(times),
        [Finding("startup", f"Start-up took {times.describe()}.", False, advice=times.advice)],
        Table("Start-up", ("phase", "s", "share"), rows),
        [*lines, *filter(None, [times.advice])],
    )
