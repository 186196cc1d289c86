"""Where the agent's parts send what they measure."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from vllm_probe.agent.folder import LaunchFolder
from vllm_probe.agent.log import ServerLog
from vllm_probe.agent.metrics.counters import Counters
from vllm_probe.agent.rollups import Rollups
from vllm_probe.agent.series import Rows

encode_lines = msgspec.json.Encoder().encode_lines


class Outputs(NamedTuple):
    folder: LaunchFolder
    rollups: Rollups
    counters: Counters
    log: ServerLog

    def save(self, series: str, rows: Sequence[msgspec.Struct], period: Rows) -> None:
        """Add rows to their file and to its rollups. For the agent's thread only."""
        self.folder.append(series, encode_lines(rows), period)
        self.rollups.add(series, rows)
