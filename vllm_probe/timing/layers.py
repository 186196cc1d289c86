"""Wrappers on a model's methods, which go in for one forward and come out again."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from vllm_probe.timing import dynamo
from vllm_probe.timing.marks import Marks, Plan
from vllm_probe.timing.structure import Target
from vllm_probe.timing.tape import Timer


def timed(call: Callable[..., Any], region: Timer) -> Callable[..., Any]:
    def in_region(*args: Any, **kwargs: Any) -> Any:
        if dynamo.tracing():
            return call(*args, **kwargs)
        with region:
            return call(*args, **kwargs)

    # For code that inspects the signature. All of functools.wraps would cost ten times as much.
    in_region.__wrapped__ = call  # type: ignore[attr-defined]
    return in_region


class LayerWrappers:
    """Shadows each target's method in its owner's __dict__: hooks would not fire on modules whose
    `forward` vLLM calls directly, and setattr on a module is ten times slower.

    With a `plan`, it also puts marks in the model's compiled code, and `ends` is for those.
    """

    def __init__(
        self,
        targets: Iterable[Target],
        region: Callable[[Target], Timer],
        plan: Plan | None = None,
        ends: Collection[str] = (),
    ) -> None:
        # Tied layers and shared kernels are one object reached twice.
        unique = {(id(target.owner), target.method): target for target in targets}
        self._targets = [
            (target.owner, target.method, region(target)) for target in unique.values()
        ]
        self._outside_layers = [
            each
            for each, target in zip(self._targets, unique.values(), strict=True)
            if target.layer is None
        ]
        self._marks = Marks(plan, region, ends) if plan and plan.targets() else None
        self._undo: list[tuple[dict[str, Any], str, Any, Any]] = []

    def install(self, layers_run: bool = True) -> None:
        """While a step samples its layers do not run, and nearly all of the wrappers are theirs."""
        # Looked up afresh, so that whatever else has wrapped the method since is still called.
        for owner, method, region in self._targets if layers_run else self._outside_layers:
            attributes = owner.__dict__
            wrapper = timed(getattr(owner, method), region)
            self._undo.append((attributes, method, attributes.get(method), wrapper))
            attributes[method] = wrapper
        if self._marks and layers_run:
            self._marks.install()

    def remove(self) -> None:
        if self._marks:
            self._marks.remove()
        for attributes, method, before, wrapper in self._undo:
            # A module may replace its own forward on the first call; that must stand.
            if attributes.get(method) is wrapper:
                if before is None:
                    del attributes[method]
                else:
                    attributes[method] = before
        self._undo.clear()
