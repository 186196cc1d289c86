"""How much of the directory's volume the probe may use. The model's cache may share it."""

import math
import os
from pathlib import Path
from typing import NamedTuple

_MARGIN_SHARE, _MOST_MARGIN_BYTES = 0.2, 400_000_000


class Volume(NamedTuple):
    total_bytes: float
    free_bytes: float

    @property
    def margin_bytes(self) -> float:
        """Pruning keeps this much free."""
        return min(_MARGIN_SHARE * self.total_bytes, _MOST_MARGIN_BYTES)

    @property
    def is_low(self) -> bool:
        return self.free_bytes < self.margin_bytes

    def has_room(self, size: int) -> bool:
        """Whether a write would leave half of the margin. The other half gives pruning time."""
        return self.free_bytes - size >= self.margin_bytes / 2


_UNLIMITED = Volume(math.inf, math.inf)


def volume_of(path: Path) -> Volume:
    """The path need not exist yet. A file system that reports no size has no limit."""
    try:
        usage = os.statvfs(path)
    except OSError:
        return _UNLIMITED if path == path.parent else volume_of(path.parent)
    total_bytes = usage.f_blocks * usage.f_frsize
    return Volume(total_bytes, usage.f_bavail * usage.f_frsize) if total_bytes else _UNLIMITED
