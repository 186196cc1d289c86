"""A compiled model's attention and feed-forward blocks, and the weights that they are known by.

Layers share their generated code, so only a weight's address says whose call it is.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from vllm_probe.formats.names import BLOCKS, MLP, MOE
from vllm_probe.timing.structure import Target, is_experts, is_instance_of, is_linear


@dataclass(eq=False)
class Block:
    target: Target
    parts: list["Part"] = field(default_factory=list)
    # On a GPU the experts' weights stay inside one operator, which is known by its name.
    experts_operator: "Part | None" = None

    def was_seen(self, seen: set["Part"]) -> bool:
        """Whether enough of it was seen to know where it begins and ends.

        Some attention projections, and often a router, run inside an operator and cannot be seen.
        """
        if self.target.name == MOE:
            return any(part in seen for part in (self.experts_operator, *self._needed()))
        return len(seen.intersection(self.parts)) >= 2 and seen.issuperset(self._needed())

    def _needed(self) -> list["Part"]:
        return [part for part in self.parts if part.needed]


@dataclass(eq=False)
class Part:
    """One projection of a block, or its experts. Its weight is `holder[key]`."""

    block: Block
    needed: bool
    holder: dict[str, Any] = field(default_factory=dict)
    key: str = ""


def compiled_blocks(targets: Iterable[Target]) -> list[Block]:
    blocks = []
    for target in targets:
        if target.compiled and target.name in BLOCKS:
            block = Block(target)
            block.parts += _parts(block)
            if target.name == MOE:
                block.experts_operator = Part(block, needed=True)
            blocks.append(block)
    return blocks


def parts_by_address(blocks: Iterable[Block]) -> dict[int, Part]:
    """Ask again for each forward: a reload may move a weight, and free its address for reuse."""
    found = [(part.holder[part.key].data_ptr(), part) for block in blocks for part in block.parts]
    by_address = dict(found)
    if len(by_address) < len(found):
        owners = Counter(address for address, _ in found)
        by_address = {address: part for address, part in found if owners[address] == 1}
    # An empty tensor's address.
    by_address.pop(0, None)
    return by_address


def _parts(block: Block) -> Iterator[Part]:
    name, modules = block.target.name, list(block.target.owner.modules())
    in_experts = {inner for outer in filter(is_experts, modules) for inner in outer.modules()}
    for module in modules:
        if is_linear(module):
            is_output = is_instance_of(module, "RowParallelLinear")
            # Only the largest, since a fused norm may be given the next projection's scale.
            for holder, key in _cpu_handle(module) or _largest_parameter(module):
                yield Part(block, name == MLP or (is_output and name != MOE), holder, key)
        elif module in in_experts:
            for key, weight in module.named_parameters(recurse=False):
                if weight.dim() > 2:
                    yield Part(block, True, module._parameters, key)


def _largest_parameter(module: Any) -> list[tuple[dict[str, Any], str]]:
    sizes = {key: weight.nbytes for key, weight in module.named_parameters(recurse=False)}
    return [(module._parameters, max(sizes, key=sizes.__getitem__))] if sizes else []


def _cpu_handle(module: Any) -> list[tuple[dict[str, Any], str]]:
    """vLLM's CPU build keeps a packed weight, or oneDNN's handle for it, in a closure."""
    cells = getattr(getattr(module, "cpu_linear", None), "__closure__", None) or ()
    held = [getattr(cell.cell_contents, "handler_tensor", cell.cell_contents) for cell in cells]
    return [({"weight": each}, "weight") for each in held if hasattr(each, "data_ptr")][:1]
