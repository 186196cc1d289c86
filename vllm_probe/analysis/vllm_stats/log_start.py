"""What a log says of one start of vLLM: its flags, its start-up, and its warnings of slow paths."""

import re
from typing import NamedTuple

from vllm_probe.causes.finding import Finding
from vllm_probe.causes.flags import Flags
from vllm_probe.causes.preemption import BEFORE_AMPERE
from vllm_probe.formats.launch import Startup

# The lines that a start begins with, of which a release prints some.
PLATFORM = re.compile(r"Automatically detected platform (\w+)")
_BEGINS = {
    "version": re.compile(r"(?:vLLM API server|[ ▄█▀]+) version:? (\d[\w.+]{0,60})"),
    "args": re.compile(r"(?:non-default args: |args: Namespace)"),
}
_ENGINE = re.compile(r"Initializing an? .{0,20}engine \(v?(\d[\w.+]{0,60})\)")
_READY = re.compile(r"Starting vLLM (?:API )?server")
# Older releases have only these, which carry no time.
_LISTENS = re.compile(r"(?:INFO: +)?(?:Application startup complete|Uvicorn running on)")
_SETTING = re.compile(r"""(\w+)['"]?(?:: |=)['"]?([\w./-]{1,200})""")
_RENAMED = {
    "kv_cache_dtype": "cache_dtype",
    "method": "speculative_method",
    "num_speculative_tokens": "speculative_num_speculative_tokens",
    "num_spec_tokens": "speculative_num_speculative_tokens",
    "kv_connector": "kv_transfer_kv_connector",
    "device_config": "worker_cls",
}
# The times in its lines are whole seconds.
_LEAST_PHASE_S = 0.5
_NUMBER = r"(\d{1,9}(?:\.\d+)?)"
_TIMES = {
    "download": re.compile(rf"Time spent downloading weights for .*: {_NUMBER} s"),
    "read": re.compile(rf"Loading weights took {_NUMBER} s"),
    "model": re.compile(rf"(?:Model loading|Loading model weights) took .* and {_NUMBER} s"),
    "compile": re.compile(rf"(?:torch\.compile (?:takes|took)|\(compilation:) {_NUMBER} s"),
    "graphs": re.compile(rf"Graph capturing finished in {_NUMBER} s"),
    "engine": re.compile(rf"init engine \(.*\) took {_NUMBER} s"),
}
_BEFORE_AMPERE = re.compile(r"for Volta and Turing|compute capability (?:>= 8|of at least 8|7\.)")
_COMPILE_CACHE = re.compile(r"(Directly load )|Compiling a graph for")


class _SlowPath(NamedTuple):
    pattern: str
    text: str
    advice: str


_SLOW_PATHS = (
    _SlowPath(
        r"Enforce eager set|Cudagraph is disabled under eager"
        r"|'enforce_eager': True|, enforce_eager=True",
        "It runs in eager mode, with no CUDA graphs, which makes small batches slower.",
        "Leave out --enforce-eager. The price: a longer start, and memory for the graphs.",
    ),
    _SlowPath(
        r"specified quantization=\w+ explicitly, so forcing",
        "--quantization forces a slower kernel than vLLM would choose, as it warns.",
        "Leave out --quantization.",
    ),
    _SlowPath(
        r"does not have native support for FP[48]",
        "This GPU cannot compute in the model's FP8 or FP4, so vLLM warns of slower prefills.",
        "If prompts are long, use a checkpoint or a GPU that suit each other.",
    ),
    _SlowPath(
        r"Using default [\w ]{1,30} config\. Performance might",
        "vLLM has no tuned kernel config for this model and GPU, and warns that it may be slow.",
        "Make one with vLLM's `benchmarks/kernels/benchmark_moe.py --tune`, or its like there.",
    ),
    _SlowPath(
        r"JIT compilation during inference",
        "Kernels were compiled while it served, and each held requests up once.",
        "Send it a few requests before it takes traffic, and keep TRITON_CACHE_DIR on a volume.",
    ),
)
_SLOW_PATH = re.compile("|".join(f"({each.pattern})" for each in _SLOW_PATHS))


class LogStart:
    """`began_s` is the time of its first line, if the log has that."""

    def __init__(self, began_s: float | None = None) -> None:
        self.began_s, self.is_ready = began_s, False
        self.settings: dict[str, object] = {}
        self._begins: set[str] = set()
        self._seconds: dict[str, float] = {}
        self._last_s: float | None = None
        # When each of those was last logged.
        self._ended_s: dict[str, float] = {}
        self._ready_s: float | None = None
        self._compile_cached: bool | None = None
        self._slow_paths: set[_SlowPath] = set()

    def is_ended_by(self, text: str) -> bool:
        """Whether this line is one of the first of the next start."""
        begins = (name for name, pattern in _BEGINS.items() if pattern.match(text))
        return any(self.is_ready or name in self._begins for name in begins)

    def feed(self, text: str, time_s: float | None) -> None:
        if found := _SLOW_PATH.search(text):
            self._slow_paths.add(_SLOW_PATHS[(found.lastindex or 1) - 1])
        if self.is_ready:
            return
        self._last_s = time_s or self._last_s
        self._read_settings(text)
        for name, pattern in _TIMES.items():
            if found := pattern.search(text):
                # Each rank logs its own. One release logs a clock's reading as a second figure.
                seconds, since_s = float(found[1]), (time_s or 0) - (self.began_s or 0)
                if time_s and seconds <= since_s + 1:
                    self._seconds[name] = max(self._seconds.get(name, 0), seconds)
                    self._ended_s[name] = time_s
        if found := _COMPILE_CACHE.search(text):
            self._compile_cached = bool(found[1]) and self._compile_cached is not False
        if _READY.match(text) or _LISTENS.match(text):
            self.is_ready, self._ready_s = True, self._last_s

    def _read_settings(self, text: str) -> None:
        for name, pattern in _BEGINS.items():
            if found := pattern.match(text):
                self._begins.add(name)
                self.settings |= {"vllm_version": found[1]} if name == "version" else {}
        if found := PLATFORM.match(text):
            self.settings["worker_cls"] = found[1]
        if _BEFORE_AMPERE.search(text):
            self.settings["gpu_name"] = BEFORE_AMPERE
        if found := _ENGINE.match(text):
            self.settings["vllm_version"] = found[1]
        if found or text.startswith(("non-default args: ", "args: ", "Chunked prefill is enabled")):
            pairs = reversed(_SETTING.findall(text))
            self.settings |= {_RENAMED.get(k, k): v.rstrip(".") for k, v in pairs if v != "None"}

    @property
    def flags(self) -> Flags:
        return Flags.of(self.settings)

    @property
    def lists_flags(self) -> bool:
        return "args" in self._begins

    @property
    def model(self) -> str | None:
        model = self.settings.get("model_tag") or self.settings.get("model")
        return None if model is None else str(model)

    @property
    def slow_paths(self) -> list[Finding]:
        """vLLM's statistics do not show what these cost, so they are plain facts."""
        own = [each for each in _SLOW_PATHS if each in self._slow_paths]
        own = [each for each in own if self.flags.on_gpu or each is not _SLOW_PATHS[0]]
        return [Finding("slow_path", each.text, False, advice=each.advice) for each in own]

    @property
    def startup(self) -> Startup | None:
        if not (self._begins and self.began_s and self._ready_s and self._ready_s > self.began_s):
            return None
        total_s, seconds = self._ready_s - self.began_s, self._seconds.get
        download_s = seconds("download", 0)
        loading_s = seconds("model", download_s + seconds("read", 0))
        initialising_s = self._ended_s.get("engine", self.began_s) - seconds("engine", 0)
        loaded_s = self._ended_s.get("model") or self._ended_s.get("read") or initialising_s
        phases_s = {
            "set_up": loaded_s - loading_s - self.began_s,
            "download": download_s,
            "weights": loading_s - download_s,
            "compile": seconds("compile", 0),
            "graphs": seconds("graphs", 0),
            "warm_up": seconds("engine", 0) - seconds("compile", 0) - seconds("graphs", 0),
            "api_server": self._ready_s - self._ended_s.get("engine", self._ready_s),
        }
        phases_s = {name: round(s, 3) for name, s in phases_s.items() if s >= _LEAST_PHASE_S}
        phases_s["other"] = round(max(0, total_s - sum(phases_s.values())), 3)
        return Startup(
            total_s=total_s,
            phases_s=phases_s,
            # vLLM logs a download only if it took half a second.
            weights_cached=False if download_s else None,
            compile_cached=self._compile_cached,
        )
