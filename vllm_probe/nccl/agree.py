"""Lets ranks find out whether all of them want the check, when some may never ask."""

import time
from typing import Any

_POLL_S = 0.02


def all_agree(store: Any, key: str, rank: int, world_size: int, deadline_s: float) -> bool:
    """Whether every rank called this in time. All callers get the same answer, however late.

    `store` is a torch.distributed Store. A collective would hang on the rank that never comes.
    """
    if store.add(f"{key}/rank{rank}", 1) == 1:
        store.add(f"{key}/arrived", 1)
    deadline = time.monotonic() + deadline_s
    # Polled, because a Store's own wait logs a C++ stack trace when it times out.
    while not (complete := store.add(f"{key}/arrived", 0) >= world_size):
        if time.monotonic() >= deadline:
            break
        time.sleep(_POLL_S)
    # The last rank may arrive just as another gives up: whoever writes first decides for all.
    verdict: bytes = store.compare_set(f"{key}/verdict", "", "yes" if complete else "no")
    return verdict == b"yes"
