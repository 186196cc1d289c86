"""What holds the server back apart from the model: the host, and padding."""

from typing import Literal

import msgspec

from vllm_probe.analysis.read.blind_spots import find_blind_spots
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.summary.section import Section
from vllm_probe.causes.finding import UNTESTED, Change, Finding
from vllm_probe.formats.releases import Releases, release_has, release_of
from vllm_probe.wording import percent, whole

# From this share of decoding time without work on the device, the host is the limit.
HOST_BOUND_IDLE_SHARE = 0.2
# A host that needs this much of the device's time to launch a model's kernels is being waited for.
_LAUNCH_BOUND_SHARE = 0.9
_PADDING_SHARE = 0.1
# Batches that are too large for the graphs matter from this share of the decoding time.
_PAST_GRAPHS_SHARE = 0.1
# A longer gap is a pause, which is a finding of its own and says nothing about the other steps.
_PAUSE_MS = 1000
# The kernels that prepare a batch take 0.03 to 0.18 ms in published traces. A run's own minimum
# would not do: where the host is always behind, that has the wait in it too.
_PREPARING_KERNELS_MS = 0.2
# Regions are slow to look up, and a mean of these waits needs no more records than this.
_MAX_PREPARATIONS = 5000
# Later releases have it on wherever it works, and refuse to start if it is forced elsewhere.
_ASYNC_OFF_BY_DEFAULT = Releases(gone_in="0.14")
_GRAPHS_PRICE = "a longer start, and some GPU memory"
_ON_CPU = "the records have no device's times, as on a CPU, which is host and device at once."
_HEADLINE = "The GPU waits for the host, which limits the speed of decoding."


class Bound(msgspec.Struct):
    verdict: Literal["host", "device"] | None
    device_idle_share: float | None
    explanation: str


class Padding(msgspec.Struct):
    tokens: int
    padded_tokens: int
    waste_share: float


class Limits(msgspec.Struct):
    bound: Bound
    padding: Padding | None


class _Decoding(msgspec.Struct):
    """Of the steps that decode: a request ran then, so the device was not waiting for one."""

    forwards: int
    on_host: int
    pipeline: bool | None
    launch_bound: bool | None
    # The means of a step's length and of the device's waits in it.
    step_ms: float | None
    between_ms: float | None
    preparing_ms: float | None
    before_sampling_ms: float | None
    # The most that it can have waited for its batch in records that do not say.
    unseen_ms: float | None
    most_tokens: int | None
    most_requests: int | None

    @property
    def total_ms(self) -> float:
        return self.forwards * (self.step_ms or 0)


class _Graphs(msgspec.Struct):
    """What the steps that only decode replayed."""

    largest_full: int | None
    smallest_piecewise: int | None


class _PastGraphs(msgspec.Struct):
    """Why batches past the largest graph make the host the limit, and how to give them graphs."""

    explanation: str
    change: Change


def idle_while_preparing(device_ms: str = "prepare_ms") -> str:
    """SQL for the time for which a device waited between a step's start and its model's.

    It cannot wait for longer than the host takes. A step with a prefill is left out, since it may
    run an encoder or load an adapter there.
    """
    host_ms = "regions['step.execute'].host_ms - regions['model.forward'].host_ms"
    return f"""if(phase = 'decode' AND clock = 'cuda' AND {device_ms} IS NOT NULL,
        greatest(0, least({device_ms} - {_PREPARING_KERNELS_MS}, {host_ms})), 0)"""


def section(recording: Recording) -> Section[Limits]:
    decoding = _measure(recording)
    bound = _judge(decoding, recording)
    if past := _past_graphs(decoding, recording):
        bound = Bound("host", bound.device_idle_share, past.explanation)
    opening = (
        f"{bound.verdict.title()}-bound" if bound.verdict else "Host- or device-bound does not show"
    )
    lines = [f"{opening}: {bound.explanation}"] * (bound.explanation != _ON_CPU)
    found = [_host_bound(lines[0], past, recording)] if bound.verdict == "host" else []
    query = """
        SELECT sum(tokens) AS tokens, sum(padded_tokens) AS padded_tokens,
            1 - sum(tokens) / sum(padded_tokens) AS waste_share
        FROM steps WHERE counted AND is_serving(phase) AND tokens > 0 AND padded_tokens >= tokens
            AND peer_tokens IS NULL
        HAVING count(*) > 0"""
    if padding := next(iter(recording.database.read(Padding, query)), None):
        share, tokens = padding.waste_share, padding.padded_tokens
        lines.append(f"Padding: {percent(share)} of the {whole(tokens)} tokens computed.")
        if share >= _PADDING_SHARE:
            text = (
                f"{share:.0%} of the tokens computed are padding. CUDA graph capture sizes closer "
                "to the usual batch sizes would reduce that."
            )
            found.append(Finding("padding", text, problem=False))
    return Section(Limits(bound, padding), found, lines=lines)


def _measure(recording: Recording, where: str = "true") -> _Decoding:
    old_records = idle_while_preparing("if(prepare_ms IS NULL, regions['step.execute'].self_ms, 0)")
    decoding = f"""warm WHERE decode_tokens > 0 AND is_serving(phase) AND forward_ms IS NOT NULL
        AND coalesce(device_gap_ms, 0) < {_PAUSE_MS} AND {where}"""
    query = f"""
        WITH every_step AS MATERIALIZED (
            SELECT count(*) AS forwards, count(*) FILTER (clock = 'host') AS on_host,
                max(pp_rank) > 0 AS pipeline,
                avg(coalesce(launch_share >= {_LAUNCH_BOUND_SHARE}, false)::INTEGER)
                    FILTER (clock = 'cuda' AND NOT detail) > 0.5 AS launch_bound,
                avg(device_gap_ms + step_ms(forward_ms, sample_gap_ms)) AS step_ms,
                avg(device_gap_ms) AS between_ms,
                avg(coalesce(sample_gap_ms, 0)) AS before_sampling_ms,
                max(tokens) AS most_tokens, max(requests) AS most_requests
            FROM {decoding}
        )
        FROM every_step, (
            SELECT avg({idle_while_preparing()}) AS preparing_ms, avg({old_records}) AS unseen_ms
            FROM {decoding} AND hash(id)
                % (SELECT 1 + forwards // {_MAX_PREPARATIONS} FROM every_step)::UBIGINT = 0
        )"""
    return recording.database.read_one(_Decoding, query)


def _judge(decoding: _Decoding, recording: Recording) -> Bound:
    if not decoding.forwards:
        return Bound(None, None, "no forward is known to have decoded.")
    if decoding.on_host == decoding.forwards:
        return Bound(None, None, _ON_CPU)
    if any(s.reason == "unreliable_times" for s in find_blind_spots(recording.inputs.folders)):
        return Bound(None, None, "this GPU's times are not reliable.")
    if not decoding.step_ms:
        return Bound(None, None, "the records do not have the device's gap between steps.")
    waits_ms = {
        "between steps": decoding.between_ms or 0,
        "while the host prepares the batch": decoding.preparing_ms or 0,
        "before sampling": decoding.before_sampling_ms or 0,
    }
    idle = round(sum(waits_ms.values()) / decoding.step_ms, 6)
    parts = ", ".join(f"{ms:.2f} ms {where}" for where, ms in waits_ms.items() if round(ms, 2))
    why = f"while decoding, the device is idle for {idle:.0%} of the time"
    why += f" ({parts})." if parts else "."
    if recording.synchronized:
        return Bound(None, idle, "`sync` mode makes the host and the device wait for each other.")
    if decoding.pipeline or recording.flags.get("pipeline_parallel_size") not in (None, 1):
        return Bound(None, idle, f"{why} But a pipeline stage also waits for the other stages.")
    if idle >= HOST_BOUND_IDLE_SHARE:
        if recording.flags.get("data_parallel_size") not in (None, 1):
            why += " Data-parallel engines that step together also wait for each other's hosts."
        return Bound("host", idle, why)
    if decoding.launch_bound:
        why = (
            "the host takes as long to launch the model's kernels as the device takes to finish "
            "them. Full CUDA graphs remove that cost."
        )
        return Bound("host", idle, why)
    if idle + (decoding.unseen_ms or 0) / decoding.step_ms >= HOST_BOUND_IDLE_SHARE:
        why += " These records do not say whether it also waits while the host prepares the batch."
        return Bound(None, idle, why)
    return Bound("device", idle, why)


def graph_size_flag(version: str | None, phase: str) -> str | None:
    """The flag that gives a phase's larger batches CUDA graphs, if the release has one."""
    flags = (
        "-cc.max_decode_cudagraph_capture_requests"
        if phase == "decode"
        else "-cc.max_prefill_cudagraph_capture_tokens",
        # Where the two above exist, this one would replace both of their defaults.
        "--max-cudagraph-capture-size",
        "--cuda-graph-sizes",
    )
    return next((flag for flag in flags if release_has(version, flag)), None)


def _version(recording: Recording) -> str | None:
    versions = {launch.versions.get("vllm") for launch in recording.launches}
    return versions.pop() if len(versions) == 1 else None


def _past_graphs(decoding: _Decoding, recording: Recording) -> _PastGraphs | None:
    """A batch that fits can lose its graph too, as for a data-parallel peer's. It is left out."""
    flags, version = recording.flags, _version(recording)
    max_tokens = flags.get("compilation.max_cudagraph_capture_size")
    if not (isinstance(max_tokens, int) and max_tokens > 0):
        return None
    if flags.get("enforce_eager") or not decoding.total_ms:
        return None
    max_requests = flags.get("compilation.max_decode_cudagraph_capture_requests")
    max_requests = max_requests if isinstance(max_requests, int) else None
    query = """
        SELECT max(coalesce(padded_tokens, tokens)) FILTER (graph = 'full') AS largest_full,
            min(requests) FILTER (graph = 'piecewise') AS smallest_piecewise
        FROM warm WHERE phase = 'decode'"""
    seen = recording.database.read_one(_Graphs, query)
    # A worker turns full graphs off if its attention backend cannot use them, whatever the flag.
    full_graphs = seen.largest_full is not None or (
        flags.get("compilation.cudagraph_mode") != "PIECEWISE"
        and not (
            seen.smallest_piecewise and seen.smallest_piecewise <= (max_requests or max_tokens)
        )
    )
    if not (flag := graph_size_flag(version, "decode" if full_graphs else "prefill")):
        return None
    by_requests, too_large = flag.endswith("requests"), f"tokens > {max_tokens}"
    if by_requests and max_requests:
        too_large = f"requests > {max_requests}"
    elif (
        by_requests
        and seen.largest_full
        and "speculative.method" not in flags
        and flags.get("data_parallel_size") in (None, 1)
    ):
        # The limit is not in the records, but neither drafts nor a peer can be the reason.
        too_large += f" OR graph = 'piecewise' AND requests > {seen.largest_full}"
    past = _measure(recording, f"phase = 'decode' AND graph != 'full' AND ({too_large})")
    bound = _judge(past, recording)
    if bound.verdict != "host" or past.total_ms < _PAST_GRAPHS_SHARE * decoding.total_ms:
        return None
    graph = "full" if full_graphs else "piecewise"
    inside = _judge(_measure(recording, f"phase = 'decode' AND graph = '{graph}'"), recording)
    idle, idle_inside = bound.device_idle_share or 0, inside.device_idle_share
    if idle_inside is not None and idle <= idle_inside and not past.launch_bound:
        return None
    why = (
        f"batches of up to {whole(past.most_requests)} requests are too large for the "
        f"{'full ' * full_graphs}CUDA graphs, and take {past.total_ms / decoding.total_ms:.0%} of "
        f"the decoding time. The device is idle for {idle:.0%} of those steps"
    )
    why += "." if idle_inside is None else f", against {idle_inside:.0%} of the steps in graphs."
    if past.launch_bound:
        why += " It also waits inside the model, for the host to launch each kernel."
    sizes = (max_requests, past.most_requests) if by_requests else (max_tokens, past.most_tokens)
    return _PastGraphs(why, Change(flag, *sizes, _GRAPHS_PRICE))


def _host_bound(text: str, past: _PastGraphs | None, recording: Recording) -> Finding:
    flags, version = recording.flags, _version(recording)
    if flags.get("enforce_eager"):
        change = Change("--enforce-eager", True, False, _GRAPHS_PRICE)
        advice = f"Leave out {change}, so that CUDA graphs launch the kernels."
    elif past:
        change = past.change
        advice = f"Try {change}, so that those batches replay a graph."
        if change.flag.startswith("-cc."):
            advice += " Leave out --max-cudagraph-capture-size if it is set: vLLM refuses the two."
    elif (
        flags.get("async_scheduling") is False
        and release_has(version, "--async-scheduling")
        and release_of(version) in _ASYNC_OFF_BY_DEFAULT
        and "speculative.method" not in flags
        and flags.get("distributed_executor_backend") in ("mp", "uni")
    ):
        change = Change("--async-scheduling", False, True, "structured output may not work with it")
        advice = f"Try {change}, which prepares the next step while the GPU runs this one."
    else:
        advice = (
            "Give vLLM faster cores of its own, and look for host work in each step, such as "
            "structured output or a logits processor. `vllm-probe trace` shows the gaps."
        )
        return Finding("bound", text, advice=advice, headline=_HEADLINE)
    advice += f" {UNTESTED} The price: {change.price}."
    return Finding("bound", text, advice=advice, changes=[change], headline=_HEADLINE)
