"""Where a worker is among a run's ranks."""

from collections.abc import Sequence

import msgspec

from vllm_probe.wording import rank_name


class Placement(msgspec.Struct):
    run: str | None
    dp_rank: int
    pp_rank: int
    tp_rank: int

    @property
    def group(self) -> tuple[str, int, int]:
        """The same for tensor-parallel ranks that run the same batches."""
        return self.run or "", self.dp_rank, self.pp_rank

    @property
    def place(self) -> tuple[str, int, int, int]:
        return (*self.group, self.tp_rank)


def rank_names(ranks: Sequence[Placement], limit: int | None = None) -> list[str]:
    """The names of the first few, with only the parts that differ among all."""
    rows = [msgspec.structs.asdict(rank) for rank in ranks]
    return [rank_name(row, rows) for row in rows[:limit]]
