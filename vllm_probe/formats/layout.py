"""The names inside a launch folder. Released folders must stay readable, so none may change."""

import re
from pathlib import Path

# <UTC start>-<8 hex>, so that sorting by name sorts by age.
LAUNCH_FOLDER = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]{8}")

LAUNCH = "launch.json"
HEARTBEAT = "heartbeat.json"
STOPPING = "stopping.json"
BUNDLES = "crash_*.crash"
CHECKS = "all-reduce-*.json"
SNAPSHOTS = "*.snapshot.pickle"
CAPTURE_REQUEST = "capture-request.json"
CAPTURE_ANSWERS = "capture-*.answer.json"
CAPTURES = (CAPTURE_REQUEST, CAPTURE_ANSWERS, "capture-*.start", "capture-*.pt.trace.json.gz")
STATES = "state-*.json"
ENGINES = "engine-*.json"
LOSSES = "lost-*-[0-9]*.json"
RESERVES = "bundle-[0-9].reserve"
FATAL_STACKS = "fatal-*-[0-9]*.txt"
STACKS = (FATAL_STACKS, "stuck-*-[0-9]*.txt")

# Series of JSON lines. Each process appends to <series>-<host>-<pid>.jsonl; when that fills, it
# becomes <series>-<host>-<pid>.<number>.jsonl, and a moment later the same name with .gz.
RECORDS = "records"
STALLS = "stalls"
GPU = "gpu"
SCHEDULER = "scheduler"
REQUESTS = "requests"
HOST = "host"
DELIVERIES = "deliveries"
SERIES = (RECORDS, STALLS, GPU, SCHEDULER, REQUESTS, HOST, DELIVERIES)
# This one is never gzipped, so that damage stays within a line. Its older files are merged into
# rollups-<host>-<pid>.<seconds in a period>s-<hash>.jsonl.
ROLLUPS = "rollups"


def series_files(folder: Path, series: str) -> list[Path]:
    """Every file of a series, each process's in the order written."""
    packed = set(folder.glob(f"{series}-*.jsonl.gz"))
    # Just after gzipping, both forms of a file exist.
    plain = {p for p in folder.glob(f"{series}-*.jsonl") if Path(f"{p}.gz") not in packed}
    return sorted(packed | plain)


def process_file(folder: Path, kind: str, host: str, pid: int, suffix: str) -> Path:
    return folder / f"{kind}-{re.sub(r'[^A-Za-z0-9_-]', '_', host)}-{pid}{suffix}"


def state_file(folder: Path, host: str, pid: int) -> Path:
    return process_file(folder, "state", host, pid, ".json")


def engine_file(folder: Path, host: str, pid: int) -> Path:
    return process_file(folder, "engine", host, pid, ".json")


def losses_file(folder: Path, host: str, pid: int) -> Path:
    return process_file(folder, "lost", host, pid, ".json")


def reserve_file(folder: Path, number: int) -> Path:
    """It holds room for one crash bundle."""
    return folder / f"bundle-{number}.reserve"


def fatal_stack_file(folder: Path, host: str, pid: int) -> Path:
    """faulthandler's output on a fatal signal. Empty for a process that had none."""
    return process_file(folder, "fatal", host, pid, ".txt")


def capture_answer_file(folder: Path, capture: str, host: str, pid: int) -> Path:
    return process_file(folder, f"capture-{capture}", host, pid, ".answer.json")


def capture_trace_file(folder: Path, capture: str, host: str, pid: int) -> Path:
    return process_file(folder, f"capture-{capture}", host, pid, ".pt.trace.json.gz")


def capture_start_file(folder: Path, capture: str, dp_rank: int) -> Path:
    """It holds the step from which an engine's ranks trace."""
    return folder / f"capture-{capture}-dp{dp_rank}.start"


def check_file(folder: Path, dp_rank: int, pp_rank: int) -> Path:
    return folder / f"all-reduce-dp{dp_rank}-pp{pp_rank}.json"


def launch_folders(directory: Path) -> list[Path]:
    """The launch folders directly inside a directory, oldest first."""
    return sorted(p for p in directory.glob("*") if LAUNCH_FOLDER.fullmatch(p.name) and p.is_dir())
