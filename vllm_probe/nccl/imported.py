"""Grades the saved output of nccl-tests' all_reduce_perf."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from vllm_probe.formats.check import Check, Rank
from vllm_probe.nccl.fabric import ONE_RANK, SEVERAL_HOSTS, Fabric, Link, named_fabric
from vllm_probe.nccl.grade import failed_test, grade
from vllm_probe.nccl.reference import FULL_NODE
from vllm_probe.nccl.timing import Timing

# What mpirun --tag-output and srun --label put before each piece of a line.
_LAUNCHER_TAG = re.compile(r"\[\d+,\d+\]<std(?:out|err)>:|^\s*\d+: |\[\d+\](?=[ #])")
_RANK = re.compile(
    r"Rank +(\d{1,6}) (?: *Group +\d+ )? *Pid +\d+ on +(\S+) device +\d+ \[\S+\] (.*)"
)
_COLUMNS = re.compile(r"^[# ]*size\s+count\s.*\bbusbw\b")
_ROW = re.compile(r"^ *\d{1,15}\s+\d+\s+[a-z]\w*(?:\s|$)")
_COLLECTIVE = re.compile(r"Collective test starting: (\w+)")
_SETTINGS = re.compile(r"\bnThread \d+ nGpus \d")
_FAILED = re.compile(r"Out of bounds values *: *[1-9]")
_ERROR = re.compile(r"Test (?:(?:NCCL|CUDA|HIP) )?(?:failure|timeout) .*")
# A run's parts, in the order that they are printed. Any may have been left out.
_PARTS = (_COLLECTIVE, _SETTINGS, _RANK, _COLUMNS, _ROW, re.compile("Out of bounds values"))
_FIGURES = ["time", "algbw", "busbw", "#wrong"]
_NOT_ALL_REDUCE = "this is the output of another collective. Run all_reduce_perf."
# Bandwidths are printed with two decimals, which is too coarse below this.
_PRECISE_GB_PER_SEC = 0.5


class _Row(NamedTuple):
    size_bytes: int
    time_us: float
    algbw: float
    busbw: float
    # The count of wrong elements, or None where they were not counted.
    wrong: float | None
    # What old versions print instead: the largest error, which need not be zero.
    error: float


@dataclass
class Output:
    rows: list[_Row] = field(default_factory=list)
    ranks: dict[int, Rank] = field(default_factory=dict)
    failed: bool = False
    # The first error that ended the test.
    error: str | None = None
    # The numbers of lines that began as a row and could not be read.
    skipped: list[int] = field(default_factory=list)
    # Whether it says that it is an all-reduce, and whether it shows itself to be something else.
    is_named: bool = False
    is_other: bool = False
    # What went wrong in the file's other runs.
    other_failure: str | None = None


def parse(lines: Iterable[tuple[int, str]]) -> Output:
    """Read numbered lines of output. Raises ValueError unless they hold one all-reduce run."""
    runs = {run[0][0]: _parse_run(run) for run in _runs(lines)}
    candidates = {number: run for number, run in runs.items() if not run.is_other}
    known = [
        number for number, run in candidates.items() if run.rows or (run.is_named and run.error)
    ]
    # A run that failed before its first row may not have said what it was.
    failed = [number for number, run in candidates.items() if run.error]
    if len(known) > 1:
        raise ValueError(f"a second run begins on line {known[1]}. Give one at a time.")
    if known or failed:
        output = runs.pop((known or failed)[0])
        failures = (
            run.error or "wrong values." for run in runs.values() if run.error or run.failed
        )
        return replace(output, other_failure=next(failures, None))
    if skipped := [number for run in candidates.values() for number in run.skipped]:
        raise ValueError(
            f"line {skipped[0]} begins as a row of all_reduce_perf, but neither it nor "
            "any other is whole. Save the output unchanged, with NCCL_DEBUG unset."
        )
    if len(candidates) < len(runs):
        raise ValueError(_NOT_ALL_REDUCE)
    raise ValueError("it holds no row of all_reduce_perf's table.")


def _runs(lines: Iterable[tuple[int, str]]) -> Iterator[list[tuple[int, str]]]:
    """The lines that matter, a run at a time. A run ends where an earlier part comes again."""
    run: list[tuple[int, str]] = []
    reached = 0
    for number, line in lines:
        line = _LAUNCHER_TAG.sub("", line[:1000])
        part = next((n for n, pattern in enumerate(_PARTS) if pattern.search(line)), None)
        if part is not None:
            # Ranks print their lines at once, so those may come late.
            opens = _PARTS[part] in (_COLLECTIVE, _SETTINGS)
            if run and (part <= reached if opens else part < reached >= _PARTS.index(_ROW)):
                yield run
                run = []
            reached = part
        if part is not None or _ERROR.search(line):
            run.append((number, line))
    if run:
        yield run


def _parse_run(lines: list[tuple[int, str]]) -> Output:
    output = Output()
    columns: list[str] | None = None
    out_of_place_only: list[_Row] = []
    for number, line in lines:
        words = line.lstrip("# ").split()
        if _COLUMNS.search(line):
            columns = ["time" if word == "cputime" else word for word in words]
        elif rank := _RANK.search(line):
            output.ranks[int(rank[1])] = Rank(host=rank[2], gpu=rank[3].strip())
        elif name := _COLLECTIVE.search(line):
            output.is_named = name[1].startswith("all_reduce")
            output.is_other = not output.is_named
        elif error := _ERROR.search(line):
            output.error = output.error or error[0].strip()
        elif _FAILED.search(line):
            output.failed = True
        elif _ROW.match(line):
            output.is_other |= _is_other_row(words, columns or _usual_columns(words))
            row = _row(words, columns or _usual_columns(words))
            if row is None:
                output.skipped.append(number)
                short = _row(words, (columns or _usual_columns(words))[: -len(_FIGURES)])
                out_of_place_only += [short] if short and short.size_bytes else []
            elif row.size_bytes:
                output.rows.append(row)
    # A changed tool prints only these. A single such row is more likely a whole one, cut.
    if not output.rows and len(out_of_place_only) == len(output.skipped) > 1:
        output.rows, output.skipped = out_of_place_only, []
    output.is_other |= _has_other_bus_factor(output)
    return output


def _is_other_row(words: list[str], columns: list[str]) -> bool:
    """An all-reduce has an operator and no root. Unlike sendrecv, it checks both placements."""
    cells = list(zip(columns, words, strict=False))
    wrong = [word for name, word in cells if name == "#wrong"]
    return (
        ("redop", "none") in cells
        or any(name == "root" and word.isdigit() for name, word in cells)
        or (wrong[1:] == ["N/A"] and wrong[0].isdigit())
    )


def _has_other_bus_factor(output: Output) -> bool:
    """busbw / algbw is 2(n-1)/n for an all-reduce of n ranks, and at most 1 for the others."""
    fastest = max(output.rows, key=lambda row: row.algbw, default=None)
    if fastest is None or fastest.algbw < _PRECISE_GB_PER_SEC:
        return False
    return 0 < fastest.busbw / fastest.algbw < (1.1 if len(output.ranks) > 2 else 0.97)


def grade_output(output: Output, gpu: str | None, link: Link) -> Check:
    """Grade parsed output. If `gpu` is None, it is taken from the output's list of devices."""
    if output.other_failure:
        check = grade_output(replace(output, other_failure=None), gpu, link)
        check.reason += f" Another run failed, and is not graded: {output.other_failure}"
        return check
    ranks = [rank for _, rank in sorted(output.ranks.items())]
    gpu = gpu or (ranks[0].gpu if ranks else None)
    if output.error:
        check = failed_test(output.error, world_size=len(ranks), gpu=gpu, link=link, ranks=ranks)
        with suppress(ValueError):
            check.sizes = grade_output(replace(output, error=None), gpu, link).sizes
        return check
    world_size = _world_size(output)
    if not gpu:
        raise ValueError("it does not name the GPU. Give --gpu, such as --gpu h100.")
    if world_size == 1:
        fabric = Fabric(gpu, link, unknown=ONE_RANK)
    elif len({rank.host for rank in ranks}) > 1:
        fabric = Fabric(gpu, link, unknown=SEVERAL_HOSTS)
    elif world_size > FULL_NODE and not ranks:
        fabric = Fabric(gpu, link, unknown="More than eight ranks ran, on hosts not listed.")
    else:
        fabric = named_fabric(gpu, link, world_size)
    return grade(fabric, _timings(output), world_size=world_size, source="nccl-tests", ranks=ranks)


def _usual_columns(words: list[str]) -> list[str]:
    """Name the columns of a row that was pasted without its header."""
    root = ["root"] if words[4:5] == ["-1"] else []
    return ["size", "count", "type", "redop", *root, *_FIGURES, *_FIGURES]


def _row(words: list[str], columns: list[str]) -> _Row | None:
    # A timestamp is the last column, and holds a space.
    if len(words) < len(columns) or (len(words) > len(columns) and columns[-1] != "timestamp"):
        return None
    figures: dict[str, list[float]] = {name: [] for name in (*_FIGURES, "error")}
    try:
        for name, word in zip(columns, words, strict=False):
            if name in figures and word != "N/A":
                figures[name].append(float(word))
        # Out of place comes first, and is what vLLM does.
        time_us, algbw, busbw = (figures[name][0] for name in _FIGURES[:3])
    except (ValueError, IndexError):
        return None
    if not (1e-6 < time_us < 1e12 and 0 <= algbw < 1e12 and 0 <= busbw < 1e12):
        return None
    # Without a header, only its fraction tells an old version's error from a count.
    wrong = [count for count in figures["#wrong"] if count.is_integer()]
    error = max(figures["error"] + figures["#wrong"], default=0)
    return _Row(int(words[0]), time_us, algbw, busbw, max(wrong, default=None), error)


def _world_size(output: Output) -> int:
    """Work out the number of ranks, n: for an all-reduce, busbw / algbw is 2(n-1)/n."""
    fastest = max(output.rows, key=lambda row: row.algbw)
    listed = len(output.ranks)
    if fastest.algbw < _PRECISE_GB_PER_SEC:
        if not listed:
            raise ValueError("it does not say how many ranks ran. Keep its `# Rank` lines.")
        return listed
    factor = fastest.busbw / fastest.algbw
    if factor == 0:
        return 1
    implied = round(2 / max(2 - factor, 0.001))
    return listed if math.isclose(listed, implied, rel_tol=0.25) else max(listed, implied)


def _timings(output: Output) -> list[Timing]:
    """Give one timing for each size: the median, if it was run several times."""
    suspect = max(output.rows, key=lambda row: (row.error, row.size_bytes))
    by_size: dict[int, list[_Row]] = {}
    for row in output.rows:
        by_size.setdefault(row.size_bytes, []).append(row)
    timings = []
    for rows in by_size.values():
        counts = [row.wrong for row in rows if row.wrong is not None]
        correct = not any(counts) if counts else None
        if output.failed and suspect in rows:
            correct = False
        row = sorted(rows)[len(rows) // 2]
        busbw = row.busbw if row.busbw >= _PRECISE_GB_PER_SEC else None
        timings.append(Timing(row.size_bytes, row.time_us / 1e6, correct, busbw))
    return timings
