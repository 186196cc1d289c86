"""What differs between launches: versions, the driver, flags, the probe's settings, and GPUs."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_probe.formats import layout
from vllm_probe.formats.launch import Launch
from vllm_probe.formats.reading import read_matching
from vllm_probe.formats.state import State
from vllm_probe.redact.redactor import REDACTED

Facts = dict[tuple[str, str], Any]

_KINDS = ("version", "flag", "setting", "gpu")
# Two servers may well differ in these, and none of them changes a forward's time.
_HARMLESS = {
    "BI100_PROFILE_DIR", "BI100_PROFILE_MAX_MB", "BI100_PROFILE_LOG_EVERY", "served_model_name",
    "seed", "download_dir", "tokenizer",
}  # fmt: skip


@dataclass(frozen=True)
class Difference:
    kind: str
    name: str
    # None where it is not set.
    base: object
    new: object


def facts_of(launch: Launch) -> Facts:
    saved = launch.model_dump(mode="json")
    parts = (saved["versions"], saved["flags"], saved["settings"], {"name": launch.gpu_name})
    return {
        (kind, "GPU" if kind == "gpu" else name): value
        for kind, part in zip(_KINDS, parts, strict=True)
        for name, value in part.items()
        if value is not None
    }


def all_values(launches: Sequence[Launch]) -> Facts:
    """A period can span launches. Where those disagree, the value is a list of each in turn."""
    each, facts = [facts_of(launch) for launch in launches], Facts()
    for key in set().union(*each):
        values = list({json.dumps(own.get(key)): own.get(key) for own in each}.values())
        facts[key] = values[0] if len(values) == 1 else values
    return facts


def commonest_values(launches: Sequence[Launch]) -> Facts:
    each = [facts_of(launch) for launch in launches]
    return {
        key: json.loads(Counter(json.dumps(own.get(key)) for own in each).most_common(1)[0][0])
        for key in set().union(*each)
    }


def gpu_uuids(folders: Sequence[Path]) -> Facts:
    states = read_matching(State, folders, layout.STATES).values()
    uuids = sorted({state.process.gpu_uuid for state in states if state.process.gpu_uuid})
    return {("gpu", "UUIDs"): " ".join(uuids)} if uuids else {}


def differences(base: Facts, new: Facts) -> list[Difference]:
    """Not knowing a value is no change. It may be redacted, or a driver or GPU not saved."""
    keys = sorted(base | new, key=lambda key: (_KINDS.index(key[0]), key[1]))
    found = (Difference(*key, base.get(key), new.get(key)) for key in keys)
    return [each for each in found if each.base != each.new and _is_known(each)]


def that_may_matter(found: list[Difference]) -> list[Difference]:
    return [each for each in found if each.name not in _HARMLESS]


def _is_known(each: Difference) -> bool:
    values, may_be_unsaved = (each.base, each.new), each.kind == "gpu" or each.name == "driver"
    return REDACTED not in values and not (may_be_unsaved and None in values)
