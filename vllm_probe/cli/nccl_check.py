"""`vllm-probe nccl-check`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vllm_probe.analysis.read.errors import InputError
from vllm_probe.cli import console

if TYPE_CHECKING:
    from vllm_probe.formats.check import Check

# Under torchrun the first rank to exit ends the rest, and it is rank 0 that reports.
_LATER_RANKS_WAIT_S = 5


def nccl_check(
    devices: Annotated[
        str | None,
        typer.Option(
            metavar="LIST",
            help="Positions in CUDA_VISIBLE_DEVICES, such as 2,5; or cpu. Default: every GPU.",
        ),
    ] = None,
    deadline: Annotated[
        float, typer.Option(metavar="SECONDS", help="Call it a hang after this long.")
    ] = 120,
    saved: Annotated[
        str | None,
        typer.Option("--from", metavar="FILE", help="Grade saved all_reduce_perf output instead."),
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --from: the GPU, such as h100.")
    ] = None,
    link: Annotated[
        str | None, typer.Option(metavar="nvlink|pcie", help="With --from: what joins the GPUs.")
    ] = None,
    as_json: console.AsJson = False,
) -> None:
    """Measure the all-reduce between GPUs and grade it. MAJOR exits with 1."""

    with console.input_errors():
        if saved is not None and devices is not None:
            raise InputError("Give --from to grade a file or --devices to measure, not both.")
        if saved is None and (gpu or link):
            raise InputError("--gpu and --link go with --from. A measurement asks NVML for both.")
        if not 0 < deadline < float("inf"):
            raise InputError(f"--deadline must be more than 0 seconds, not {deadline}.")
        check = _measured(devices, deadline) if saved is None else _imported(saved, gpu, link)
    if as_json:
        console.print_json(check.model_dump())
    else:
        _show(check)
    raise typer.Exit(int(check.status == "MAJOR"))


def _imported(path: str, gpu: str | None, link: str | None) -> "Check":
    from vllm_probe.analysis.read.archives import unpack
    from vllm_probe.analysis.read.blocks import Damage
    from vllm_probe.analysis.read.lines import Log
    from vllm_probe.analysis.read.paths import resolve
    from vllm_probe.nccl.imported import grade_output, parse

    link = (link or "").strip().lower()
    if link not in ("nvlink", "pcie"):
        raise InputError("--from needs --link nvlink or --link pcie. See `nvidia-smi topo -m`.")
    damage, files = Damage(), resolve([path]).files if unpack(Path(path)) else [Path(path)]
    if len(files) != 1:
        raise InputError(f"{path} holds {len(files)} files. Give one run's output at a time.")
    try:
        output = parse((line.number, line.text) for line in Log(files[0], damage).lines())
        check = grade_output(output, gpu, "pcie" if link == "pcie" else "nvlink")
    except ValueError as error:
        raise InputError(f"Cannot grade {path}: {error}") from None
    for note in damage.notes():
        console.warn(note)
    if output.skipped:
        console.warn(
            f"Rows that could not be read, skipped: {len(output.skipped):,}, "
            f"the first on line {output.skipped[0]}."
        )
    return check


def _measured(devices: str | None, deadline_s: float) -> "Check":
    from vllm_probe.nccl import grade, standalone

    try:
        import torch
    except ImportError:
        raise InputError(
            "Measuring needs torch: run this in vLLM's environment, or use --from."
        ) from None
    try:
        plan = standalone.make_plan(devices, torch.cuda.device_count(), os.environ)
    except ValueError as error:
        raise InputError(f"Cannot choose the devices: {error}.") from None
    reports = 0 in plan.devices
    if reports and devices is None and plan.devices[0] == "cpu":
        console.warn("torch sees no GPU, so this measures gloo between CPU processes.")
    try:
        measured = standalone.run(plan, deadline_s + (0 if reports else _LATER_RANKS_WAIT_S))
    except standalone.Unfinished as error:
        if reports:
            return grade.unfinished(str(error), plan.world_size)
        console.warn(str(error))
        raise typer.Exit(1) from None
    if not reports:
        raise typer.Exit
    return grade.grade_measured(*measured, source="command", world_size=plan.world_size)


def _show(check: "Check") -> None:
    from vllm_probe.nccl.text import describe, ratio_text, size_text

    console.say(describe(check))
    rows = [
        (
            size_text(size.bytes),
            f"{size.latency_us:,.1f}",
            f"{size.busbw_gb_per_sec:,.2f}",
            None if size.expected_gb_per_sec is None else f"{size.expected_gb_per_sec:,.2f}",
            None if size.ratio is None else ratio_text(size.ratio),
            {True: "right", False: "WRONG", None: None}[size.sums_correct],
            size.status,
        )
        for size in check.sizes
    ]
    if rows:
        headers = ("Size", "Time, us", "Bus GB/s", "Healthy", "Share", "Sums", "Grade")
        console.table("", headers, rows)
