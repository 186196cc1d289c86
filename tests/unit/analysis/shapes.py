"""A server's lines, saved in each of the ways that people save them."""

import csv
import gzip
import io
import json
import re
from datetime import datetime, timezone

TIME = "2026-01-02T03:04:05.123456789Z"


def text(lines, end="\n"):
    return "".join(line + end for line in lines).encode()


def each(template):
    return lambda lines: text(template.replace("@", line) for line in lines)


def edited(old, new):
    return lambda lines: text(re.sub(old, new, line, count=1) for line in lines)


def parts(line, size):
    return [line[start : start + size] for start in range(0, len(line), size)]


def docker(lines, size=16384):
    for line in lines:
        for part in parts(line + "\n", size):
            yield json.dumps({"log": part, "stream": "stdout", "time": TIME}, separators=(",", ":"))
            if size < 1000:
                yield json.dumps({"log": "noise on the other stream\n", "stream": "stderr"})


def cri(lines, size=8192, time=TIME):
    for line in lines:
        *first, last = parts(line, size)
        for part in first:
            yield f"{time} stdout P {part}"
            yield f"{time} stderr F noise on the other stream"
        yield f"{time} stdout F {last}"


def stamped(lines):
    """With times that rise, newest first, as Loki lists them."""
    times = [f"2026-01-02T03:{n // 300:02}:{n // 5 % 60:02}Z" for n in range(len(lines))]
    return list(zip(times, lines, strict=True))[::-1]


def loki_api(lines):
    values = [[str(1767323045000000000 + n), line] for n, line in enumerate(lines)][::-1]
    return {"data": {"result": [{"stream": {"pod": "vllm-0"}, "values": values}]}}


def table(*rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue().encode()


def grafana_csv(lines):
    return b"\xef\xbb\xbf" + table(("Time", "Line"), *stamped(lines), quoting=csv.QUOTE_ALL)


def timed(lines):
    """With Unix times in ms, oldest first. Lines share a time, as those of a traceback do."""
    return [(1767323045000 + 750 * (n // 3), line) for n, line in enumerate(lines)]


def dated(ms, form="%Y-%m-%dT%H:%M:%S.%fZ"):
    return f"{datetime.fromtimestamp(ms / 1000, timezone.utc):{form}}"


def indented(*documents):
    return text(json.dumps(document, indent=2) for document in documents)


def fluent_bit(line, size=10**6):
    *first, last = parts(line, size) or [""]
    for tag, part in [*(("P", part) for part in first), ("F", last)]:
        fields = {"time": TIME, "stream": "stdout", "_p": tag, "log": part}
        yield json.dumps(fields | {"kubernetes": {"pod_name": "vllm-0"}})


def through_fluent_bit(shape, size=10**6):
    return lambda lines: shape([part for line in lines for part in fluent_bit(line, size)])


def firelens(line):
    fields = {"container_name": "/vllm", "source": "stdout", "partial_message": "true"}
    for last, part in (("false", line[:30]), ("true", line[30:])):
        yield json.dumps(fields | {"partial_last": last, "log": part})


def events(lines, **more):
    return [
        more | {"timestamp": ms, "message": line, "ingestionTime": ms + 9}
        for ms, line in timed(lines)
    ]


def get_log_events(lines):
    return indented({"events": events(lines), "nextForwardToken": "f/1"})


def aws_tail(lines, form="{time} ecs/vllm/0f3a {line}"):
    return text(
        form.format(time=dated(ms, "%Y-%m-%dT%H:%M:%S.%f+00:00"), line=line)
        for ms, line in timed(lines)
    )


def insights(lines, read=str):
    return [
        {"@timestamp": dated(ms, "%Y-%m-%d %H:%M:%S.%f")[:-3], "@message": read(line)}
        for ms, line in timed(lines)[::-1]
    ]


def insights_csv(lines):
    return table(("@timestamp", "@message"), *(row.values() for row in insights(lines)))


def query_results(lines):
    rows = [[{"field": key, "value": row[key]} for key in row] for row in insights(lines)]
    return indented({"results": rows, "status": "Complete"})


def gcloud(lines, payload=lambda line: {"textPayload": line}):
    """Newest first. Its times have as few digits as they need."""
    resource = {"labels": {"container_name": "server", "pod_name": "vllm-0"}}
    return [
        {"insertId": f"{n:x}", "resource": resource, "severity": "ERROR", **payload(line)}
        | {"timestamp": dated(ms).replace(".000000", "")}
        for n, (ms, line) in enumerate(timed(lines))
    ][::-1]


def gcloud_csv(lines):
    """Every other line was taken for JSON."""
    columns = ("insertId", "jsonPayload.message", "resource.labels.pod_name", "textPayload")
    rows = [
        (n, line * (n % 2), "vllm-0", line * (1 - n % 2), dated(ms))
        for n, (ms, line) in enumerate(timed(lines))
    ]
    return table((*columns, "timestamp"), *rows[::-1])


def journal(lines):
    return [
        {"__CURSOR": "s=1", "__REALTIME_TIMESTAMP": f"{ms}000", "_HOSTNAME": "node-a"}
        | {"MESSAGE": line, "SYSLOG_IDENTIFIER": "vllm"}
        for ms, line in timed(lines)
    ]


def journal_export(entries):
    def field(name, value):
        if value.isprintable():
            return f"{name}={value}\n".encode()
        return b"%b\n%b%b\n" % (name.encode(), len(x := value.encode()).to_bytes(8, "little"), x)

    return b"".join(b"".join(map(field, entry, entry.values())) + b"\n" for entry in entries)


def journal_reversed(form):
    return lambda lines: text(
        f"{dated(ms, form)} node-a vllm[80]: {line}" for ms, line in timed(lines)[::-1]
    )


def formatted(line, prefixed):
    prefix, name, pid, message = re.match(r"(\((\w+) pid=(\d+)\) ).*?\] (.*)", line).groups()
    if prefixed:
        return prefix + json.dumps({"message": message})
    fields = {"levelname": "INFO", "processName": name, "process": int(pid), "message": message}
    return json.dumps(fields)


# With the service's own time on each line.
EXPORTS = {
    "get-log-events": get_log_events,
    "get-log-events, in pages": lambda x: indented(
        {"events": events(x)[3:]}, {"events": []}, {"events": events(x)[:3]}
    ),
    "get-log-events, below its command": lambda x: b"$ aws logs\n" + get_log_events(x) + b"$ \n",
    "get-log-events, fluent bit": through_fluent_bit(get_log_events),
    "get-log-events, firelens": lambda x: get_log_events([p for y in x for p in firelens(y)]),
    "get-log-events, forwarded docker": lambda lines: get_log_events(
        [json.dumps({"log": line, "stream": "stdout"}) for line in lines]
    ),
    "filter-log-events on one line": lambda lines: json.dumps(
        {"events": events(lines, logStreamName="2026/[$LATEST]a b")}
    ).encode(),
    "events through jq -c": lambda lines: text(map(json.dumps, events(lines)[::-1])),
    "events through --query": lambda lines: indented(timed(lines)),
    "aws logs tail": aws_tail,
    "aws logs tail, fluent bit": through_fluent_bit(aws_tail),
    "aws logs tail as json": lambda lines: aws_tail(
        ["\n" + json.dumps({"log": line}, indent=4) for line in lines]
    ),
    "cloudwatch csv": lambda lines: table(("timestamp", "message"), *timed(lines)),
    "cloudwatch csv from a spreadsheet": lambda x: table(
        ("Timestamp", "MESSAGE"), *timed(x), delimiter=";"
    ),
    "insights csv": insights_csv,
    "insights csv, fluent bit in parts": through_fluent_bit(insights_csv, 70),
    "insights json": lambda lines: indented(insights(lines)),
    "insights json, fluent bit": through_fluent_bit(lambda x: indented(insights(x, json.loads))),
    "get-query-results": query_results,
    "gcloud": lambda lines: indented(gcloud(lines)),
    "gcloud --order=asc": lambda lines: indented(gcloud(lines)[::-1]),
    "gcloud, json payload": lambda lines: indented(
        gcloud(lines, lambda line: {"jsonPayload": {"message": line}})
    ),
    "gcloud through jq -c": lambda lines: text(map(json.dumps, gcloud(lines))),
    "gcloud csv": gcloud_csv,
    "journalctl json-pretty": lambda lines: indented(*journal(lines)),
    "journalctl json-pretty -r": lambda lines: indented(*journal(lines)[::-1]),
    "journalctl json -r": lambda lines: text(map(json.dumps, journal(lines)[::-1])),
    "journalctl export": lambda lines: journal_export(journal(lines)),
    "journalctl export, crlf": lambda x: journal_export(journal(x)).replace(b"\n", b"\r\n"),
    "journalctl export -r": lambda lines: journal_export(journal(lines)[::-1]),
    "journalctl short-iso -r": journal_reversed("%Y-%m-%dT%H:%M:%S+00:00"),
}
PREFIX = r"^(\(\w+ pid=\d+\))"
SHAPES = EXPORTS | {
    "plain": text,
    "no last newline": lambda lines: text(lines)[:-1],
    "crlf": lambda lines: text(lines, "\r\n"),
    "bom": lambda lines: b"\xef\xbb\xbf" + text(lines),
    "gzip": lambda lines: gzip.compress(text(lines[:3])) + gzip.compress(text(lines[3:])),
    "powershell": lambda lines: text(lines, "\r\n").decode().encode("utf-16"),
    "header of 0.6": edited(r"\[(\w+\.py:\d+\])", r"\1"),
    "extra bracket": edited(r"(\.py:\d+)\]", r"\1[]"),
    "colours": edited(PREFIX, "\x1b[1;36m\\1\x1b[0;0m"),
    "colours through syslog": edited(PREFIX, r"#033[36m\1#033[0m"),
    "colours without escape": edited(PREFIX, " [1;36m\\1\ufffd[0;0m"),
    "stacked prefixes": each("(EngineCore_0 pid=80) @"),
    "logging prefix of 0.32": each("blue-@"),
    "logging prefix of 0.20": edited(r"INFO", "blue-INFO"),
    "ray": each("\x1b[36m(RayWorkerWrapper pid=7, ip=192.0.2.1)\x1b[0m @"),
    "ray data": each("(MapWorker(MapBatches(Actor)) pid=9, ip=192.0.2.1) @"),
    "docker": lambda lines: text(docker(lines)),
    "docker, split": lambda lines: text(docker(lines, 61)),
    "docker, split after the prefix": lambda lines: text(docker(lines, 999)),
    "compose": each("vllm-1  | @"),
    "compose in colour": each("\x1b[36mvllm  | \x1b[0m@"),
    "cri": lambda lines: text(cri(lines)),
    "cri-o, split": lambda lines: text(cri(lines, 53, "2026-01-02T03:04:05.1+00:00")),
    "kubectl": each(f"[pod/vllm-0/server] {TIME} @"),
    "journalctl": each("Jan 02 03:04:05 node-a vllm[80]: @"),
    "journalctl in French": each("févr. 02 03:04:05 node-a vllm[80]: @"),
    "journalctl short-iso": each("2026-01-02T03:04:05+0000 node-a vllm[80]: @"),
    "journalctl -r": journal_reversed("%b %d %H:%M:%S"),
    "journalctl short-full -r": journal_reversed("%a %Y-%m-%d %H:%M:%S UTC"),
    "journalctl short-monotonic": each("[   12.345678] node-a vllm[80]: @"),
    "messages through --query": lambda lines: indented(lines),
    "journalctl json": lambda lines: text(json.dumps({"MESSAGE": line}) for line in lines),
    "journalctl bytes": lambda lines: text(json.dumps({"MESSAGE": [*x.encode()]}) for x in lines),
    "logcli": lambda lines: text(f'{time} {{pod="vllm-0"}} {x}' for time, x in stamped(lines)),
    "logcli jsonl": lambda lines: text(
        json.dumps({"labels": {"pod": "vllm-0"}, "line": line, "timestamp": time})
        for time, line in stamped(lines)
    ),
    "loki api": lambda lines: json.dumps(loki_api(lines)).encode(),
    "loki api through jq": lambda lines: json.dumps(loki_api(lines), indent=2).encode(),
    "grafana json": lambda lines: json.dumps(
        [{"line": line, "timestamp": time, "fields": {}} for time, line in stamped(lines)]
    ).encode(),
    "grafana csv": grafana_csv,
    "json formatter": lambda lines: text(formatted(line, False) for line in lines),
    "json formatter behind a prefix": lambda lines: text(formatted(x, True) for x in lines),
    "json formatter in docker": lambda lines: text(docker([formatted(x, False) for x in lines])),
    "ci": each("[2026-01-02T03:04:05Z] @"),
    "launcher": each("2026-01-02 03:04:05 | ERROR | stderr | @"),
    "markdown quote": each("> @"),
    "progress bar": each("Capturing graphs:  3%| | 1/35\rCapturing graphs:  6%| | 2/35@"),
    "newlines lost": lambda lines: text([" ".join(lines)]),
}
