"""What every source gives: raw rows, rollups or metrics. The same causes judge them all."""

from collections.abc import Sequence
from typing import Protocol

import msgspec

from vllm_probe.analysis.read.engine import engines
from vllm_probe.analysis.read.paths import Inputs, read_launch
from vllm_probe.causes import diagnose
from vllm_probe.causes.finding import Finding
from vllm_probe.causes.flags import Flags
from vllm_probe.formats.totals import Totals


class Reader(Protocol):
    """One period of one source. Only a reader knows its source's older formats."""

    @property
    def flags(self) -> Flags: ...

    @property
    def totals(self) -> Totals: ...

    def write_time(self, unix_us: int) -> object: ...


def findings_of(reader: Reader) -> list[Finding]:
    return diagnose(reader.totals, reader.flags, reader.write_time)


def flags_of(inputs: Inputs) -> Flags:
    """The settings on which all the launches agree, and all their engines."""
    launches = filter(None, map(read_launch, inputs.folders))
    of_launches = [msgspec.to_builtins(Flags.of_launch(launch)) for launch in launches]
    return Flags.of(_agreed(of_launches), _agreed([each.model_dump() for each in engines(inputs)]))


def _agreed(tables: Sequence[dict[str, object]]) -> dict[str, object]:
    first, *others = tables or [{}]
    return {
        name: value for name, value in first.items() if all(t.get(name) == value for t in others)
    }
