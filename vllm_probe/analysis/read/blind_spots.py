"""What a launch said that it was not recording."""

from pathlib import Path

from vllm_probe.formats import layout
from vllm_probe.formats.reading import read_matching
from vllm_probe.formats.state import BlindSpot, State


def find_blind_spots(folders: list[Path]) -> list[BlindSpot]:
    """Each of them once, and those that lose records first."""
    states = read_matching(State, folders, layout.STATES).values()
    found = {spot.text: spot for state in states for spot in state.blind_spots}
    return sorted(found.values(), key=lambda spot: not spot.no_records)
