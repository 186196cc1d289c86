"""How figures, ranks, batches and causes are written. What is not known stays None."""

import json
import math
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone

EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


def milliseconds(ms: float | None) -> str | None:
    """A time in ms, with fewer decimals the larger it is."""
    if ms is None:
        return None
    return f"{ms:,.{3 if abs(ms) < 1 else 2 if abs(ms) < 100 else 1}f}"


def whole(number: float | None) -> str | None:
    return None if number is None else f"{number:,.0f}"


def percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.1%}"


def percent_below(share: float) -> str:
    """Rounded down, so that a share that falls short of a target never reads as that target."""
    return f"{math.floor(round(1000 * share, 6)) / 10:g}%"


def percent_change(new: float, base: float = 1) -> float:
    return round(100 * (new / base - 1), 3)


def signed_percent(change_percent: float | None) -> str | None:
    # Adding 0 turns -0.0 into 0.0.
    return None if change_percent is None else f"{round(change_percent, 1) + 0:+.1f}%"


def duration(ms: float) -> str:
    """A time with its unit, to about three figures."""
    if ms < 999.5:
        return f"{ms:.{2 if ms < 1 else 1 if ms < 100 else 0}f} ms"
    return f"{ms / 1000:,.{2 if ms < 10_000 else 1 if ms < 100_000 else 0}f} s"


def iso_time(unix_us: int | None) -> str | None:
    if unix_us is None:
        return None
    moment = EPOCH + timedelta(microseconds=unix_us)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def time_of_day(unix_us: int | None) -> str | None:
    """Such as `07:00:03.120`, in UTC."""
    text = iso_time(unix_us)
    return text and text[11:-1]


def date_and_time(unix_us: int, *, seconds: bool = False) -> str:
    """Such as `2026-01-02 07:00`, in UTC."""
    return str(iso_time(unix_us))[: 19 if seconds else 16].replace("T", " ")


def rate(per_s: float) -> str:
    """So many a second, to two or three figures."""
    return f"{per_s:,.{2 if per_s < 1 else 1 if per_s < 100 else 0}f}"


def setting_value(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"


def listed(items: Sequence[str], word: str = "and") -> str:
    """Such as "a, b and c"."""
    return f" {word} ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def describe_batch(
    decode_tokens: int | None, streams: int | None, requests: int | None, prefill_tokens: int | None
) -> str:
    """Such as "3 decoding requests and a prefill of 700 tokens"."""
    if decode_tokens is None:
        return "a batch that is not known"
    parts = []
    if decode_tokens:
        parts.append(counted(streams or min(decode_tokens, requests or 1), "decoding request"))
    if prefill_tokens:
        parts.append(describe_prefill(prefill_tokens))
    return " and ".join(parts) or "no batch"


def describe_prefill(tokens: int) -> str:
    return f"a prefill of {counted(tokens, 'token')}"


LATENCY_NAMES = {
    "inter_token": "between tokens",
    "first_token": "to the first token",
    "result": "to the result",
}

# What a step mostly was, by its `cause` in `summary --json`.
STEP_CAUSES = {
    "decode": "nothing unusual",
    "prefill": "the prefill",
    "host": "a wait for a CPU",
    "suspended": "a suspended process",
    "gap": "a pause between forwards",
    "cold": "a first forward, which runs cold",
    "compile": "a compile",
    "slow_forward": "a forward far slower than usual",
    "paused": "a pause that was asked for",
    "unexplained": "time that no cause explains",
    "sampling": "sampling options",
    "speculation": "drafts that did not pay",
    "lora": "loading a LoRA adapter",
    "grammar": "a wait for a grammar's masks",
    "kv_transfer": "a transfer of KV cache",
    "encoder": "encoding media",
    "data_parallel": "a wait for a data-parallel peer",
}


def describe_step_cause(cause: str) -> str:
    return STEP_CAUSES.get(cause, cause.replace("_", " "))


# The scheduler's `limit`, to follow "waiting for".
QUEUE_LIMITS = {
    "max_num_seqs": "a place in the batch (--max-num-seqs)",
    "kv_cache": "room in the KV cache",
    "token_budget": "room in a step (--max-num-batched-tokens)",
    "other": "something other than room in the batch or the KV cache",
}
