"""Keeps count of the rows that a process could not save, in a file that a full disk allows."""

import os
import threading
from itertools import pairwise
from pathlib import Path

from vllm_probe.agent.metrics.counters import Counters
from vllm_probe.formats.loss import JOIN_US, Loss, Losses, LossReason

# The file has this size from the start and is overwritten in place, which needs no free space.
_FILE_BYTES = 8192
_MAX_LOSSES = 56


class LossLog:
    """`add` is for any thread but the serving one, and `save` for the folder's writer."""

    def __init__(self, counters: Counters) -> None:
        self.unsaved = True
        self._counters = counters
        self._losses: list[Loss] = []
        self._lock = threading.RLock()

    def add(self, series: str, rows: int, reason: LossReason, first_us: int, last_us: int) -> None:
        self._counters.drop(series, rows)
        loss = Loss(series=series, rows=rows, reason=reason, first_us=first_us, last_us=last_us)
        with self._lock:
            self._losses.append(loss)
            self._losses.sort(key=lambda each: (each.series, each.reason, each.first_us))
            self._join_nearest()
            self.unsaved = True

    def save(self, path: Path) -> None:
        """May raise OSError."""
        with self._lock:
            text, self.unsaved = Losses(losses=self._losses).model_dump_json(), False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644), "wb") as file:
                file.write(text.encode().ljust(_FILE_BYTES))
        except OSError:
            self.unsaved = True
            raise

    def _join_nearest(self) -> None:
        pairs = [
            (later.first_us - earlier.last_us, place)
            for place, (earlier, later) in enumerate(pairwise(self._losses))
            if (earlier.series, earlier.reason) == (later.series, later.reason)
        ]
        apart_us, place = min(pairs, default=(None, 0))
        if apart_us is not None and (apart_us <= JOIN_US or len(self._losses) > _MAX_LOSSES):
            earlier, later = self._losses[place], self._losses.pop(place + 1)
            earlier.rows += later.rows
            earlier.last_us = max(earlier.last_us, later.last_us)
