"""Where a worker is among a run's ranks."""

from collections.abc import Sequence

import msgspec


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
    """Such as `DP1 TP0`, for the first few. A name has only the parts that differ among all."""
    labels = {"run": "", "dp_rank": "DP", "pp_rank": "PP"}
    shown = [key for key in labels if len({getattr(rank, key) for rank in ranks}) > 1]
    return [
        " ".join([*(f"{labels[key]}{getattr(rank, key)}" for key in shown), f"TP{rank.tp_rank}"])
        for rank in ranks[:limit]
    ]
