"""A server's lines, saved in each of the ways that people save them."""

import csv
import gzip
import io
import json
import re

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


def grafana_csv(lines):
    out = io.StringIO()
    csv.writer(out, quoting=csv.QUOTE_ALL).writerows([("Time", "Line"), *stamped(lines)])
    return b"\xef\xbb\xbf" + out.getvalue().encode()


def formatted(line, prefixed):
    prefix, name, pid, message = re.match(r"(\((\w+) pid=(\d+)\) ).*?\] (.*)", line).groups()
    if prefixed:
        return prefix + json.dumps({"message": message})
    fields = {"levelname": "INFO", "processName": name, "process": int(pid), "message": message}
    return json.dumps(fields)


PREFIX = r"^(\(\w+ pid=\d+\))"
SHAPES = {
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
