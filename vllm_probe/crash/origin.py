"""Where an error was raised: in which package, and in which part of vLLM."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from vllm_probe.crash.parts import CORE, FEATURES, Part
from vllm_probe.stacks import Frame

# An installed package, a model's own code, or a checkout of vLLM or of one of its plugins.
_PACKAGE = re.compile(
    r".*(?:site|dist)-packages/(\w+)[/.]|.*/(transformers_modules)/|(?:.*/)?(vllm(?:_\w+)?)/"
)
_IMPORTING = re.compile(r"\bvllm/(?!.*-packages/|.*compile_cache/).* in <module>$")
_MATCHED_CHARACTERS = 600
# Outer parts only called the inner ones, so they are ever less likely to be at fault.
_MOST_FEATURES = 2


@dataclass(frozen=True)
class Origin:
    # Of the innermost frame that lies in one.
    package: str | None
    # What vLLM was doing there, in the words that follow "was".
    doing: str | None
    # What can be turned off or replaced, the likeliest first.
    features: list[Part]
    # The innermost of the parts that every server has.
    core: Part | None


def spelled(frames: Iterable[Frame]) -> list[str]:
    """Frames as the tables' patterns see them."""
    return [f"{frame.file}:{frame.line} in {frame.function}" for frame in frames]


def origin_of(frames: Sequence[str], message: str) -> Origin:
    """`frames` are spelled, outermost first."""
    inner_first = frames[::-1]
    features = _parts_in(inner_first, FEATURES)
    core = _parts_in(inner_first, CORE)
    by_frames = features or core
    # An error about a setting is raised far from the feature, but names it.
    text = message[:_MATCHED_CHARACTERS]
    features += [p for p in FEATURES if p.words and re.search(p.words, text, re.IGNORECASE)]
    packages = (found[found.lastindex or 0] for f in inner_first if (found := _PACKAGE.match(f)))
    return Origin(
        next(packages, None),
        by_frames[0].doing if by_frames else None,
        list(dict.fromkeys(features))[:_MOST_FEATURES],
        core[0] if core else None,
    )


def _parts_in(frames: Sequence[str], parts: list[Part]) -> list[Part]:
    # vLLM imports the modules of features that are off, too.
    running = (frame for frame in frames if not _IMPORTING.search(frame))
    return [part for frame in running for part in parts if re.search(part.frame, frame)]
