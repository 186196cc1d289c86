"""Keeps the agent's thread from holding the GIL for long. Only that thread calls these.

A thread that wants the GIL would wait up to 5 ms for it. Letting go for an instant is not enough
either: torch frees the GIL in every operator, so the agent would take it straight back, and one
step would pay for a whole batch. So the work is done in short turns, with pauses between them.
"""

import time

_TURN_S, _PAUSE_S = 0.0005, 0.002
# After this long it only lets go for an instant, so that it keeps up with any load.
_PAUSES_FOR_S = 0.04
_woke_s = _turn_began_s = 0.0


def begin_turns() -> None:
    global _woke_s, _turn_began_s
    _woke_s = _turn_began_s = time.perf_counter()


def give_way() -> None:
    """Pause if this turn is over. Call it often, and with no lock held."""
    global _turn_began_s
    if (now_s := time.perf_counter()) - _turn_began_s >= _TURN_S:
        time.sleep(_PAUSE_S if now_s - _woke_s < _PAUSES_FOR_S else 0)
        _turn_began_s = time.perf_counter()
