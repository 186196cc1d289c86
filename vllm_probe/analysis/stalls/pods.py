"""Fetches pods' logs through kubectl, so its configuration and credentials apply as they are."""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.selection import DAY_US, Period, duration_us, moment_us
from vllm_probe.wording import iso_time

_TIMEOUT_S = 300


def pod_logs(
    selector: str, since: str | None, namespace: str | None, notes: list[str]
) -> Iterator[Path]:
    """A file for each run of each container, valid until the next is asked for.

    They stay apart so that a garbage collection in one cannot explain a stall in another.
    """
    if not selector.strip():
        raise InputError("--pods needs a label selector, such as app=vllm.")
    scope = [f"--namespace={namespace}"] if namespace else []
    period = [] if since is None else [_since_option(since)]
    listing = _kubectl(["get", "pods", f"--selector={selector}", "--output=json", *scope])
    pods = json.loads(listing)["items"]
    if not pods:
        raise InputError(f"No pod matches {selector!r}. Check the selector and --namespace.")
    fetched = 0
    for pod in pods:
        name = pod["metadata"]["name"]
        statuses = {s["name"]: s for s in pod.get("status", {}).get("containerStatuses", [])}
        for container in (each["name"] for each in pod["spec"]["containers"]):
            status = statuses.get(container, {})
            waiting = "waiting" in status.get("state", {})
            restarted = status.get("restartCount", 0) > 0
            if pod.get("status", {}).get("phase") == "Pending" or (waiting and not restarted):
                notes.append(f"{name}/{container} has not started, and has no log.")
                continue
            # While a container waits to restart, its log is already the previous run's.
            for previous in (True, False) if restarted and not waiting else (False,):
                command = ["logs", f"pod/{name}", f"--container={container}", "--timestamps"]
                command += [*scope, *period, *(["--previous"] if previous else [])]
                with tempfile.NamedTemporaryFile(prefix="vllm-probe-", suffix=".log") as file:
                    try:
                        _kubectl(command, file)
                    except InputError as error:
                        if not previous:
                            raise
                        notes.append(f"{name}/{container} restarted; its earlier log is gone.")
                        notes.append(str(error))
                        continue
                    fetched += 1
                    yield Path(file.name)
    if not fetched:
        raise InputError(f"No pod of {selector!r} has started, so there is no log to read.")


def _since_option(since: str) -> str:
    """A pod's log runs up to now, so a duration or a time of day counts back from that."""
    if (ago_us := duration_us(since)) is not None:
        return f"--since={max(1, round(ago_us / 1e6))}s"
    now_us = time.time_ns() // 1000
    unix_us = moment_us("--since", since, Period(now_us - DAY_US + 1, now_us), [])
    return f"--since-time={str(iso_time(unix_us))[:19]}Z"


def _kubectl(arguments: list[str], output: IO[bytes] | None = None) -> bytes:
    try:
        done = subprocess.run(
            ["kubectl", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output or subprocess.PIPE,
            stderr=subprocess.PIPE,
            timeout=_TIMEOUT_S,
        )
    except OSError as error:
        raise InputError(f"--pods needs kubectl on PATH: {error.strerror}.") from None
    except subprocess.TimeoutExpired:
        raise InputError(f"kubectl {arguments[0]} took over {_TIMEOUT_S} s.") from None
    if done.returncode:
        message = done.stderr.decode(errors="replace").strip()[-2000:]
        raise InputError(f"kubectl {' '.join(arguments[:2])} failed: {message}")
    return done.stdout
