"""What holds the server back apart from the model: the host, and padding."""

from vllm_probe.analysis import advice
from vllm_probe.analysis.read.database import Database, Row
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.summary.section import Section
from vllm_probe.causes.finding import Finding
from vllm_probe.wording import percent, whole

# From this share of decoding time without work on the device, the host is the limit.
HOST_BOUND_IDLE_SHARE = 0.2
# A host that needs this much of the device's time to launch a model's kernels is being waited for.
_LAUNCH_BOUND_SHARE = 0.9
_PADDING_SHARE = 0.1
# Anything less would print as 0.00 ms.
_SHOWN_GAP_MS = 0.005
_ON_CPU = "the model runs on the CPU, which is host and device at once."


def section(recording: Recording) -> Section:
    bound, padding = _bound(recording), _padding(recording.database)
    verdict = bound["verdict"]
    opening = f"{verdict.title()}-bound" if verdict else "Host- or device-bound does not show"
    lines = [f"{opening}: {bound['explanation']}"]
    found = []
    if verdict == "host":
        found.append(Finding("bound", lines[0], advice=advice.host_bound(recording.flags)))
    elif bound["explanation"] == _ON_CPU:
        lines = []
    if padding:
        lines.append(
            f"Padding: {percent(padding['waste_share'])} of the "
            f"{whole(padding['padded_tokens'])} tokens computed."
        )
        if padding["waste_share"] >= _PADDING_SHARE:
            text = (
                f"{padding['waste_share']:.0%} of the tokens computed are padding. CUDA graph "
                "capture sizes closer to the usual batch sizes would reduce that."
            )
            found.append(Finding("padding", text, problem=False))
    return Section({"bound": bound, "padding": padding}, found, lines=lines)


def _bound(recording: Recording) -> Row:
    """Whether the host or the device limits decoding.

    The device is idle before a step, and between its model and its sampling. Only steps that
    decode count: a request was running then, so the server was not merely waiting for one. A
    pause is a finding of its own, and says nothing about the other steps.
    """
    row = recording.database.row(f"""
        SELECT count(*) AS forwards, count(*) FILTER (clock = 'host') AS on_host,
            max(pp_rank) > 0 AS pipeline,
            sum(device_gap_ms + coalesce(sample_gap_ms, 0))
                / nullif(sum(device_gap_ms + step_ms(forward_ms, sample_gap_ms)), 0) AS idle_share,
            avg(device_gap_ms) AS gap_ms, avg(sample_gap_ms) AS before_sampling_ms,
            avg(coalesce(launch_share >= {_LAUNCH_BOUND_SHARE}, false)::INTEGER)
                FILTER (clock = 'cuda' AND NOT detail) AS launch_bound
        FROM warm WHERE decode_tokens > 0 AND is_serving(phase) AND forward_ms IS NOT NULL
            AND coalesce(device_gap_ms, 0) < {1000 * advice.FREEZE_S}""")
    idle, verdict = row["idle_share"], None
    if not row["forwards"]:
        why = "no forward is known to have decoded."
    elif row["on_host"] == row["forwards"]:
        idle, why = None, _ON_CPU
    elif recording.synchronized:
        why = "`sync` mode makes the host and the device wait for each other."
    elif idle is None:
        why = "the records do not have the device's gap between steps."
    elif row["pipeline"] or recording.flags.get("pipeline_parallel_size") not in (None, 1):
        why = (
            f"a pipeline stage also waits for the other stages. Its device is idle for {idle:.0%} "
            "of the time while decoding."
        )
    else:
        verdict = "host" if idle >= HOST_BOUND_IDLE_SHARE else "device"
        why = (
            f"while decoding, the device is idle between steps for {idle:.0%} of the time "
            f"({row['gap_ms']:.2f} ms a step)."
        )
        if (before_sampling_ms := row["before_sampling_ms"] or 0) >= _SHOWN_GAP_MS:
            why = (
                f"while decoding, the device is idle for {idle:.0%} of the time "
                f"({row['gap_ms']:.2f} ms between steps, {before_sampling_ms:.2f} ms before "
                "sampling)."
            )
        if verdict == "device" and (row["launch_bound"] or 0) > 0.5:
            verdict = "host"
            why = (
                "the host takes as long to launch the model's kernels as the device takes to "
                "finish them. Full CUDA graphs remove that cost."
            )
    return {"verdict": verdict, "device_idle_share": idle, "explanation": why}


def _padding(database: Database) -> Row | None:
    row = database.row("""
        SELECT sum(tokens) AS tokens, sum(padded_tokens) AS padded_tokens,
            1 - sum(tokens) / sum(padded_tokens) AS waste_share
        FROM steps WHERE counted AND is_serving(phase) AND tokens > 0 AND padded_tokens >= tokens
    """)
    return None if row["tokens"] is None else row
