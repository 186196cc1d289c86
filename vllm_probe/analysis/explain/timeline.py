"""How far one start of a server got, what it was started with, and whether it still gave tokens."""

import re
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from vllm_probe.analysis.explain.wordings import NAMED_ERROR
from vllm_probe.analysis.read.lines import LogLine
from vllm_probe.crash.facts import vendor_in
from vllm_probe.crash.parts import OPTIONS
from vllm_probe.crash.stages import Stage, is_later

# thinning.py must keep the lines that these match once a server is ready.
_START = re.compile(r"non-default args: |vLLM API server version |[ ▄█▀]+ version \d")
_ENGINE = re.compile(r"Initializing an? .{0,20}engine \(v?(?P<version>\d[\w.+]{0,60})\)")
_HTTP_STOP = re.compile(
    r"\[shutdown\] API server: shutdown triggered"
    r"|(?:INFO: +)?Shutting down(?: FastAPI HTTP server\.)?$"
)
_STOP = re.compile(
    rf"{_HTTP_STOP.pattern}|\[shutdown\] EngineCore: (?:trigger received|start mode=)"
    r"|Shutdown initiated \(timeout=|KeyboardInterrupt\b"
    r"|(?:Received|Got) (?:signal )?SIG(?:TERM|INT)|\*\*\* SIGTERM received"
    r"|.{0,60}\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT|Terminated$"
)
_STATISTICS = re.compile(
    r"(?:Engine (?P<engine>\d+): )?Avg prompt throughput: (?P<prompt>[\d.]+) tokens/s, "
    r"Avg generation throughput: (?P<generated>[\d.]+) tokens/s(?:, Running: (?P<running>\d+))?"
)
_REQUEST = re.compile(
    r'(?:INFO: +)?\S{1,80} - "(?P<method>[A-Z]+) (?P<path>\S+) HTTP/[\d.]+" (\d{3})'
)
_WAITING = re.compile(r"No available (?:shared memory broadcast )?block found in")
_WAITS_FOR_GPUS = re.compile(
    r"[Ww]aiting for (?:creating )?(?:a |the )?placement.group|No available node types can fulfill"
)
# What a process logs before a wait that may be long, and after it. causes/unfinished.py has each.
_NAMED_WAIT = re.compile(
    r"waiting (?:for baton release|to acquire lock|for (?:the )?file ?lock)|start build \["
    r"|(?<!finished )loading jit ops|jit.compiled; first run|building extension module"
    r"|autotuning process starts"
    r"|(?:deepgemm warmup|\.(?:safetensors|bin|gguf)|^fetching \d+ files): +\d\d?%",
    re.IGNORECASE,
)
_WAIT_ENDED = re.compile(r"[Ff]inish|process ends|Loading extension module| 100%")
_WEIGHTS = re.compile(r"(?:Model loading|Loading model weights) took (\d{1,4}(?:\.\d+)?) ?Gi?B")
_PLATFORM = re.compile(
    r"detected platform \w+|platform plugin \w+ is act|^\[aiter\] ", re.IGNORECASE
)
_GLOBAL_RANK = re.compile(r"world_size=\d+ rank=(\d{1,6}) ")
_READY = re.compile(
    r"(?:INFO: +)?(?:Application startup complete|Uvicorn running on)|Available routes are"
    r"|Starting vLLM (?:API )?server(?: \d+)? on "
)
# With no API server, this is as ready as vLLM gets.
_ENGINE_READY = re.compile(
    r"init engine \(|Graph capturing finished|(?:Processed|Rendering) prompts|Adding requests"
)
# Each line begins this stage, or ends the one before it.
_STAGES: list[tuple[Stage, re.Pattern[str]]] = [
    ("workers", re.compile(r"Initializing an? .{0,20}engine|world_size=\d+ rank=")),
    (
        "weights",
        re.compile(r"Starting to load model|Loading model from scratch|Loading \w+ checkp"),
    ),
    ("weights", re.compile(r"Using model weights format")),
    ("compile", re.compile(r"Model loading took|Loading model weights took|Warming up model for")),
    (
        "compile",
        re.compile(r"(?:\[\w+\] )?(?:Dynamo bytecode transform|torch\.compile t(?:ook|akes))"),
    ),
    ("kv_cache", re.compile(r"Available KV cache memory|[CG]PU KV cache size|# (?:\w+) blocks: ")),
    ("graphs", re.compile(r"Capturing (?:CUDA graph|cudagraphs|the model for CUDA)")),
    ("http", re.compile(r"init engine \(|Supported.tasks: ")),
]
_HAS_SETTINGS = re.compile(
    r"(?:non-default )?args: |Initializing an? |Chunked prefill is|Using max"
)
_SETTING = re.compile(
    r"\b(max[_ ]model[_ ]len|max_seq_len|max_num_seqs|max_num_batched_tokens|gpu_memory_utilization"
    r"|(?:tensor|pipeline)_parallel_size|port|quantization|device_config|enforce_eager|dtype"
    rf"|{'|'.join(OPTIONS)})"
    r"(?:': |=| )'?(?:torch\.)?([\w.-]{1,30}|\{)"
)
_VERSION = re.compile(r"version (\d[\w.+]{0,60})")

# vLLM logs its figures every 10 s, and a wait for another process every 60 s.
_HUNG_AFTER_S = 120
_HUNG_AFTER_WAITS = 3
_LONGEST_PAUSE_S = 120
_DAY_S = 86_400
_COMPARED_CHARACTERS = 16
_LAST_LINES, _MOST_WAITS = 3, 100


@dataclass
class NoTokens:
    """A period in which vLLM's figures show running requests and no tokens."""

    first: LogLine
    last: LogLine
    running: int
    seconds: int = 0


@dataclass
class Timeline:
    """What one start did. A time here is a message's place in the log, and no time of day."""

    # Whether the log shows this start's first lines, and not only a later part.
    has_start: bool = False
    has_api_server: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    stages: list[tuple[int, Stage]] = field(default_factory=list)
    # When it said that it was ready, and when anything first showed that.
    announced: int | None = None
    ready: int | None = None
    # When each pod or container was told to stop.
    stops: dict[str | None, int] = field(default_factory=dict)
    # When its HTTP server was. A server that fails to start stops only its engine.
    http_stop: int | None = None
    # The last two times that it showed tokens being generated.
    progress: deque[int] = field(default_factory=lambda: deque(maxlen=2))
    # The last wait for another process, and how many there have been since the last tokens.
    waiting: LogLine | None = None
    waits: int = 0
    waits_for_gpus: LogLine | None = None
    # By process, the wait that it has announced during start-up and not ended.
    named_waits: dict[int | None, LogLine] = field(default_factory=dict)
    no_tokens: dict[tuple[str | None, str | None], NoTokens] = field(default_factory=dict)
    # The statuses of its answers to POST requests, and the last answer that was a refusal.
    answers: Counter[int] = field(default_factory=Counter)
    refusal: LogLine | None = None
    last_lines: deque[LogLine] = field(default_factory=lambda: deque(maxlen=_LAST_LINES))
    ranks: dict[tuple[str | None, int | None], int] = field(default_factory=dict)
    # The beginning of each first line that it has logged.
    first_lines: set[str] = field(default_factory=set)

    def has_logged(self, line: LogLine) -> bool:
        further = (line.process or "").startswith("ApiServer_")
        return not further and line.text[:_COMPARED_CHARACTERS] in self.first_lines

    def may_start(self, line: LogLine) -> bool:
        return bool(_START.match(line.text) or _ENGINE.match(line.text))

    def starts_again(self, line: LogLine, failed: bool) -> bool:
        """A start has several first lines, and so has each of a server's API processes."""
        over = failed or line.source in self.stops
        if _ENGINE.match(line.text):
            return over and self.stage_at(None) not in (None, "arguments")
        return over or self._is_past_start(line)

    def stage_at(self, time: int | None) -> Stage | None:
        """None for the log's end."""
        return next((stage for at, stage in reversed(self.stages) if not time or at < time), None)

    def advanced_after(self, time: int) -> bool:
        return any(at > time for at, _ in self.stages)

    def hang(self) -> tuple[LogLine, str] | None:
        """If the log ends in a hang: the line that shows its beginning, and an account of it."""
        for period in self.no_tokens.values():
            requests = f"Requests were running ({period.running})"
            if period.seconds >= _HUNG_AFTER_S:
                return period.first, f"{requests} and gave no tokens for {period.seconds} s."
            if self.waits >= _HUNG_AFTER_WAITS:
                return period.first, f"{requests} and gave no tokens. {self._waited()}"
        # An idle worker of an older release logs such waits too.
        by_engine = self.waiting and (self.waiting.process or "").startswith("EngineCore")
        if self.waiting and by_engine and self.progress and self.waits >= _HUNG_AFTER_WAITS:
            return self.waiting, f"Tokens stopped. {self._waited()}"
        return None

    def open_waits(self) -> list[LogLine]:
        """The lines that say what an unfinished start was waiting for."""
        for_worker = [self.waiting] if self.waiting and self.waits >= _HUNG_AFTER_WAITS else []
        return [*self.named_waits.values()] or for_worker

    def feed(self, line: LogLine, text: str, time: int) -> bool:
        """Returns whether the line was one about the server's progress, and so no error."""
        if line.pid and line.tp_rank is not None:
            self.ranks[line.source, line.pid] = line.tp_rank
        if _HAS_SETTINGS.match(text):
            self._read_settings(line.text)
        if _STOP.match(text):
            self.stops.setdefault(line.source, time)
            if self.http_stop is None and _HTTP_STOP.match(text):
                self.http_stop = time
            # These two also end a traceback, or give a scheduler's reason.
            return not (text.startswith("KeyboardInterrupt") or " DUE TO " in text)
        if match := _STATISTICS.match(text):
            self._statistics(line, match, time)
        elif match := _REQUEST.match(text):
            self._answer(line, match, time)
        elif _WAITING.match(text):
            self.waiting, self.waits = line, self.waits + 1
        elif _READY.match(text) or (not self.has_api_server and _ENGINE_READY.match(text)):
            self.announced = self.announced or time
            self._become_ready(time)
        else:
            return self.ready is None and self._starting(line, text, time)
        return True

    def _is_past_start(self, line: LogLine) -> bool:
        # One pod's start is not another's restart, and further API processes start meanwhile.
        same_writer = not self.last_lines or self.last_lines[-1].source == line.source
        further = (line.process or "").startswith("ApiServer_")
        return same_writer and not further and self.stage_at(None) not in (None, "arguments")

    def _waited(self) -> str:
        return f"A process then logged {self.waits} times that it had waited a minute for another."

    def _become_ready(self, time: int) -> None:
        if self.ready is None:
            self.ready, self.waiting, self.waits, self.waits_for_gpus = time, None, 0, None
            self.stages.append((time, "serving"))

    def _starting(self, line: LogLine, text: str, time: int) -> bool:
        if line.level in ("INFO", "WARNING") and not self.stops:
            self.last_lines.append(line)
        if line.process == "APIServer" or text.startswith(("vLLM API server", "args: Namespace")):
            self.has_api_server = True
        elif text.startswith("Launching") and "headless" in text:
            self.has_api_server = False
        if not _is_error(line, text):
            self._read_hardware(line, text)
            self._follow_waits(line, text)
            if _WAITS_FOR_GPUS.search(text[:200]):
                self.waits_for_gpus = line
                return True
        if line.pid and (match := _GLOBAL_RANK.match(text)):
            self.ranks[line.source, line.pid] = int(match[1])
        stage = next((stage for stage, rule in _STAGES if rule.match(text)), None)
        if engine := _ENGINE.match(text):
            self.has_start, self.settings["version"] = True, engine["version"]
        elif _START.match(text):
            self.has_start, stage = True, "arguments"
            self.first_lines.add(text[:_COMPARED_CHARACTERS])
            if not text.startswith("non-default") and (version := _VERSION.search(text)):
                self.settings["version"] = version[1]
        if stage and is_later(stage, self.stage_at(None)):
            self.stages.append((time, stage))
            self.waiting, self.waits, self.waits_for_gpus = None, 0, None
            self.named_waits.clear()
        return stage is not None

    def _read_hardware(self, line: LogLine, text: str) -> None:
        if "detected platform cpu" in text:
            self.settings["on_cpu"] = True
        elif "[rocm" in (line.header or "") and line.level == "INFO":
            self.settings["vendor"] = "rocm"
        elif (found := _PLATFORM.search(text[:100])) and (vendor := vendor_in(found[0])):
            self.settings["vendor"] = vendor
        elif found := _WEIGHTS.match(text):
            self.settings["weights_gib"] = float(found[1])

    def _follow_waits(self, line: LogLine, text: str) -> None:
        if self.stops:
            return
        if _NAMED_WAIT.search(text[:300]) and len(self.named_waits) < _MOST_WAITS:
            self.named_waits[line.pid] = line
        elif line.level == "INFO" or _WAIT_ENDED.search(text[:300]):
            self.named_waits.pop(line.pid, None)

    def _read_settings(self, text: str) -> None:
        for name, value in _SETTING.findall(text[:50_000]):
            if name == "device_config":
                self.settings["on_cpu"] = value == "cpu"
            elif value not in ("None", "False", "0", "0.0", "auto"):
                name = "max_model_len" if name.endswith("len") else name
                self.settings[name] = value.rstrip(".")

    def _statistics(self, line: LogLine, match: re.Match[str], time: int) -> None:
        self._become_ready(time)
        engine, running = (line.source, match["engine"]), int((match["running"] or "0")[:9])
        period = self.no_tokens.pop(engine, None)
        if (match["prompt"] + match["generated"]).strip("0."):
            self.progress.append(time)
            self.waiting, self.waits = None, 0
        elif running:
            # Over a longer pause, nothing is known.
            if period and (pause_s := _seconds_between(period.last, line)) <= _LONGEST_PAUSE_S:
                period = NoTokens(period.first, line, running, period.seconds + pause_s)
                self.no_tokens[engine] = period
            else:
                self.no_tokens[engine] = NoTokens(line, line, running)

    def _answer(self, line: LogLine, match: re.Match[str], time: int) -> None:
        self._become_ready(time)
        # A scanner's requests are no client's.
        if match["method"] == "POST" and (match[3] < "400" or "completions" in match["path"]):
            self.answers[int(match[3])] += 1
            self.refusal = line if match[3] >= "400" else self.refusal


def _is_error(line: LogLine, text: str) -> bool:
    """Whether it may be part of a traceback."""
    return line.level == "ERROR" or text.startswith(" ") or bool(NAMED_ERROR.match(text))


def _seconds_between(earlier: LogLine, later: LogLine) -> int:
    """0 if either has no time."""
    if earlier.second_of_day is None or later.second_of_day is None:
        return 0
    return (later.second_of_day - earlier.second_of_day) % _DAY_S
