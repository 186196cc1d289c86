"""`vllm-probe plan`."""

from contextlib import suppress
from typing import Annotated

import typer

from vllm_probe.cli import console, reading

# The options that are spelled as vLLM's may have underscores. Unknown ones get a message of ours.
PLAN_SETTINGS = {
    "ignore_unknown_options": True,
    "token_normalize_func": lambda name: name.replace("_", "-"),
}
_WHAT_IF = "One what-if, with flags as vLLM spells them"
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_MAX_COUNT = 2**50


def _flag(help: str, least: float = 1, most: float = _MAX_COUNT, kind: type = int) -> object:
    def parse(text: str) -> object:
        """As in vLLM, 8k is 8,000 and 8K is 8,192."""
        digits, unit = (text[:-1], _UNITS[text[-1]]) if text[-1:] in _UNITS else (text, 1)
        with suppress(ValueError):
            number = float(digits) * unit
            if least <= number <= most and kind(number) == number:
                return kind(number)
        limit = f" to {most:g}" * (most < _MAX_COUNT)
        raise typer.BadParameter(
            f"{text!r} is not a {'whole ' * (kind is int)}number from {least:g}{limit}."
        )

    return typer.Option(help=help, parser=parse, metavar="N", rich_help_panel=_WHAT_IF)


def plan(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH...", help="A launch folder, or the directory above it."),
    ],
    since: reading.Since = None,
    until: reading.Until = None,
    slo: reading.Targets = None,
    as_json: console.AsJson = False,
    max_num_batched_tokens: Annotated[int | None, _flag("The most tokens in a step.")] = None,
    max_num_scheduled_tokens: Annotated[int | None, _flag("A lower limit on those.")] = None,
    max_num_seqs: Annotated[int | None, _flag("The most requests in a step.")] = None,
    max_num_active_seqs: Annotated[int | None, _flag("A lower limit on those.")] = None,
    long_prefill_token_threshold: Annotated[
        int | None, _flag("The most tokens of one prompt in a step; 0 for no limit.", 0)
    ] = None,
    num_gpu_blocks_override: Annotated[int | None, _flag("The KV cache's blocks.")] = None,
    kv_cache_memory_bytes: Annotated[int | None, _flag("Its size on each GPU.")] = None,
    gpu_memory_utilization: Annotated[
        float | None, _flag("vLLM's share of a GPU.", 0.01, 1, float)
    ] = None,
    kv_cache_dtype: Annotated[
        str | None, typer.Option(help="Such as fp8.", metavar="NAME", rich_help_panel=_WHAT_IF)
    ] = None,
    rate: Annotated[float | None, _flag("Times the recorded rate.", 0.001, 1000, float)] = None,
    replicas: Annotated[int | None, _flag("How many share that rate.", 1, 1000)] = None,
) -> None:
    """How much more this server can take, its best flags, or what one change would do."""
    from vllm_probe.analysis.plan import make_plan
    from vllm_probe.analysis.read.errors import InputError
    from vllm_probe.analysis.read.selection import Selection
    from vllm_probe.analysis.render.plan import show
    from vllm_probe.analysis.simulate.planner import Scenario
    from vllm_probe.causes.flags import option

    flags: dict[str, int | float | str | None] = {
        "max_num_batched_tokens": max_num_batched_tokens,
        "max_num_scheduled_tokens": max_num_scheduled_tokens,
        "max_num_seqs": max_num_seqs,
        "max_num_active_seqs": max_num_active_seqs,
        "long_prefill_token_threshold": long_prefill_token_threshold,
        "num_gpu_blocks_override": num_gpu_blocks_override,
        "kv_cache_memory_bytes": kv_cache_memory_bytes,
        "gpu_memory_utilization": gpu_memory_utilization,
        "cache_dtype": kv_cache_dtype,
    }
    changes = {name: value for name, value in flags.items() if value is not None}
    is_asked = changes or rate or replicas
    scenario = Scenario(changes, rate or 1, replicas or 1) if is_asked else None
    with console.input_errors():
        if unknown := [word for word in paths if word.startswith("-") and word != "-"]:
            raise InputError(
                f"`plan` cannot model {unknown[0].partition('=')[0]}. It can model "
                f"{', '.join(map(option, flags))}, --rate and --replicas."
            )
        selection, targets = Selection(since=since, until=until), reading.targets(slo)
        with reading.counter("Replaying") as count:
            result = make_plan(paths, selection, targets, scenario, count)
    if as_json:
        console.print_json(result.as_json())
    else:
        show(result)
