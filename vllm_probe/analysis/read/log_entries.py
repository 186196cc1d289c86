"""Where each log service keeps an entry's text, time and source."""

import json
import re
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import chain
from typing import Any, NamedTuple

LOKI_LABELS = ("namespace", "pod", "container", "host", "instance", "service_name", "filename")
_EPOCH = datetime(1970, 1, 1)
_ISO_TIME = re.compile(
    r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d)(?:[.,](\d{1,9}))?(?:Z|([+-])(\d\d):?(\d\d))?"
)
_UNIX_TIME = re.compile(r"(\d{10})\.?(\d{0,9})")


class Entry(NamedTuple):
    # None where journalctl hid it.
    text: str | None
    unix_ns: int | None = None
    source: str | None = None

    @property
    def utc(self) -> datetime | None:
        if self.unix_ns is None:
            return None
        return _EPOCH + timedelta(microseconds=self.unix_ns // 1000)


class _Fields(NamedTuple):
    """A service's keys or columns. A dot may also stand for a level of nesting."""

    texts: tuple[str, ...]
    times: tuple[str, ...]
    sources: tuple[str, ...]


_SERVICES = (
    # CloudWatch Logs Insights.
    _Fields(("@message", "log"), ("@timestamp",), ("@logStream", "kubernetes.pod_name")),
    # Google Cloud Logging. gcloud's own CSV spells the heading its own way.
    _Fields(
        ("textPayload", "text_payload", "jsonPayload"),
        ("timestamp",),
        (
            *(f"resource.labels.{name}" for name in ("pod_name", "container_name", "instance_id")),
            *("labels.instanceId", "labels.replica_id"),
        ),
    ),
    # journald.
    _Fields(("MESSAGE",), ("__REALTIME_TIMESTAMP",), ("_HOSTNAME", "SYSLOG_IDENTIFIER")),
    # Loki and Grafana.
    _Fields(
        ("line", "Line"),
        ("tsNs", "timestamp", "Time"),
        ("pod", *(f"{group}.{name}" for group in ("labels", "fields") for name in LOKI_LABELS)),
    ),
    # CloudWatch Logs.
    _Fields(("message",), ("timestamp",), ("logStreamName",)),
)
# Much else has such a key, so it counts only beside the service's time.
_COMMON_KEYS = ("log", "line", "message")
# A JSON formatter's object may have `message` and `timestamp` too, but it says more.
_FORMATTER_KEYS = ("level", "levelname", "exc_info", "exception")


def entry_of(record: dict[str, Any]) -> Entry | None:
    """The entry in a JSON object or a table's row, or None if it is no service's."""
    for fields in _SERVICES:
        keys = [key for key in fields.texts if key in record]
        if not keys:
            continue
        key = next((key for key in keys if record[key]), keys[0])
        time = next((record[key] for key in fields.times if key in record), None)
        if key in _COMMON_KEYS and time is None:
            continue
        if key in ("message", "line") and _is_formatted(record):
            return None
        source = "/".join(str(name) for path in fields.sources if (name := field_at(record, path)))
        text = _text(record[key] if key == "MESSAGE" else record[key] or "")
        return Entry(text, unix_ns(time), source or None)
    return None


def spelled(columns: list[str]) -> list[str]:
    """A table's columns as the services spell them, whatever their case."""
    known = [*(name for fields in _SERVICES for name in chain(*fields)), "jsonPayload.message"]
    names = {name.lower(): name for name in known}
    wanted = [names.get(column.lower(), column) for column in columns]
    return [old if new in columns else new for old, new in zip(columns, wanted, strict=True)]


def unix_ns(time: object) -> int | None:
    """An ISO time, in UTC unless it has an offset; or a Unix time in s, ms, us or ns."""
    if match := _UNIX_TIME.fullmatch(str(time)):
        return int(match[1] + match[2].ljust(9, "0"))
    if match := _ISO_TIME.fullmatch(str(time)):
        whole, fraction, sign, hours, minutes = match.groups("0")
        offset_s = (3600 * int(hours) + 60 * int(minutes)) * (-1 if sign == "-" else 1)
        with suppress(ValueError):
            seconds = int((datetime.fromisoformat(whole) - _EPOCH).total_seconds()) - offset_s
            if 0 <= seconds < 10**10:
                return seconds * 10**9 + int(fraction.ljust(9, "0"))
    return None


def _is_formatted(record: dict[str, Any]) -> bool:
    return "message" in record and any(key in record for key in _FORMATTER_KEYS)


def field_at(record: dict[str, Any], path: str) -> Any:
    if path in record:
        return record[path]
    group, _, rest = path.partition(".")
    return field_at(inner, rest) if isinstance(inner := record.get(group), dict) else None


def _text(value: Any) -> str | None:
    match value:
        case str() | None:
            return value
        # journald gives the bytes of a message that has a control character.
        case [*octets]:
            return bytes(n & 255 for n in octets if isinstance(n, int)).decode(errors="replace")
        case {"message": str(text), **others} if not others:
            return text
    # The service has parsed a line of JSON.
    return json.dumps(value, ensure_ascii=False)
