"""Cuts a bundle to its size limit, taking from the largest parts and sparing the small ones."""

import json
from typing import Any

MAX_BYTES = 1_000_000
# Room for the note on what was cut, and for a later note that a hang ended.
_SPARE_BYTES = 2_000
_LEAST_SHARE = 200


def encode(bundle: dict[str, Any]) -> bytes:
    return (json.dumps(bundle, indent=2, allow_nan=False) + "\n").encode()


def fit(
    bundle: dict[str, Any], already_cut: list[str], max_bytes: int = MAX_BYTES
) -> dict[str, Any]:
    """`bundle` holds JSON data only. `already_cut` names parts shortened on the way here."""
    fitted, limit = bundle, max_bytes - _SPARE_BYTES
    budget = min(limit, _size(bundle))
    if budget == limit:
        fitted = _shrink(bundle, budget)
    # Indentation is not in the estimate, and in deep data it is most of the file.
    while (size := len(encode(fitted))) > limit:
        budget = int(budget * 0.9 * limit / size)
        fitted = _shrink(bundle, budget)
    cut = [*already_cut, *(key for key in bundle if fitted.get(key) != bundle[key])]
    if not cut:
        return fitted
    parts = ", ".join(key[:30] for key in list(dict.fromkeys(cut))[:10])
    note = f"Shortened to fit: {parts}. Long texts keep their ends, lists their last items."
    earlier = bundle.get("_note")
    if isinstance(earlier, str) and earlier != note:
        note = f"{earlier[:300]} {note}"
    return {**fitted, "_truncated": True, "_note": note.encode("ascii", "replace").decode()}


def _size(value: Any) -> int:
    return len(json.dumps(value))


def _shrink(value: Any, budget: int) -> Any:
    size = _size(value)
    if size <= budget:
        return value
    if isinstance(value, str):
        half = max(0, len(value) * (budget - 20) // size // 2)
        return f"{value[:half]} [... cut ...] {value[len(value) - half :]}"
    if isinstance(value, list):
        kept = []
        for item in reversed(value):
            if (budget_left := budget - _size(item) - 2) < 0:
                break
            kept.append(item)
            budget = budget_left
        return kept[::-1] or [_shrink(item, budget - 2) for item in value[-1:]]
    if isinstance(value, dict):
        return _share_out(value, budget)
    return value


def _share_out(fields: dict[str, Any], budget: int) -> dict[str, Any]:
    sizes: dict[str, int] = {}
    promised = 0
    for key, item in fields.items():
        size, label = _size(item), _size(key) + 4
        promised += label + min(size, _LEAST_SHARE)
        if promised > budget:
            break
        sizes[key] = size
        budget, promised = budget - label, promised - label
    shares = {}
    for position, key in enumerate(sorted(sizes, key=sizes.__getitem__)):
        shares[key] = min(sizes[key], budget // (len(sizes) - position))
        budget -= shares[key]
    return {key: _shrink(fields[key], shares[key]) for key in sizes}
