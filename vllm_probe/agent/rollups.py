"""Keeps a process's rollups: each row that it saves is also counted here."""

import time
from collections.abc import Iterable
from functools import partial
from typing import Any

from vllm_probe.agent.features import Feature
from vllm_probe.agent.folder import LaunchFolder
from vllm_probe.agent.gil import give_way
from vllm_probe.agent.series import Rows
from vllm_probe.formats import layout
from vllm_probe.formats.rollup import MINUTE_S, Rollup, encode_line
from vllm_probe.rollups.forwards import ForwardRoller
from vllm_probe.rollups.roller import Roller
from vllm_probe.rollups.samples import DeliveryRoller, GpuRoller, HostRoller
from vllm_probe.rollups.steps import StepRoller

# While there is work, the next minute's first row ends a rollup. This is for when there is none.
_LONGEST_WAIT_S = MINUTE_S + 2
# Under a small cap a minute's raw rows could be pruned before their rollup is written. So a rollup
# also ends after one row for each so many bytes of the cap.
_CAP_BYTES_PER_ROW = 12_000


class Rollups:
    """For the agent's thread only."""

    def __init__(self, folder: LaunchFolder, pid: int, feature: Feature) -> None:
        self._folder = folder
        self._feature = feature
        self._max_rows = folder.max_bytes // _CAP_BYTES_PER_ROW
        self._rollers: dict[str, Roller[Any]] = {
            kind.series: kind(self._save, pid)
            for kind in (ForwardRoller, StepRoller, HostRoller, GpuRoller, DeliveryRoller)
        }
        self._due_s: dict[str, float] = {}

    def add(self, series: str, rows: Iterable[Any]) -> None:
        give_way()
        self._feature.run(partial(self._add, series, rows))
        give_way()

    def run(self) -> float | None:
        """A task of the agent's. With nothing to write, it asks for no wake-up."""
        if not self._due_s:
            return None
        now_s = time.monotonic()
        for series, due_s in list(self._due_s.items()):
            if now_s >= due_s:
                self._rollers[series].flush()
        return min(self._due_s.values()) - now_s if self._due_s else None

    def flush(self) -> None:
        for roller in self._rollers.values():
            self._feature.run(roller.flush)

    def _add(self, series: str, rows: Iterable[Any]) -> None:
        roller = self._rollers[series]
        roller.add(rows)
        if roller.pending >= self._max_rows:
            roller.flush()
        if roller.pending and series not in self._due_s:
            self._due_s[series] = time.monotonic() + _LONGEST_WAIT_S

    def _save(self, rollup: Rollup) -> None:
        self._due_s.pop(rollup.series, None)
        rows = Rows(1, rollup.first_us, rollup.last_us)
        self._folder.append(layout.ROLLUPS, encode_line(rollup), rows)
