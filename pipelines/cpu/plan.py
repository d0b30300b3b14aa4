"""Which ops become which stages. Planning only reads the module, and runs no compiler."""

from collections.abc import Mapping
from dataclasses import replace

from iree.compiler import ir

from ..analysis.composites import composite_name
from ..analysis.contractions import Contraction, describe
from ..analysis.fusion import Fuser, Group, Head
from ..ir.ops import Op
from .kernels import KERNELS
from .stages import Kernel, Machine, Packed, Stage, Tensor, Work


def plan(block: ir.Block, machine: Machine, composites: Mapping[str, Kernel] | None = None) -> list[Stage]:
    """In running order. The ops that are in no stage are left to the portable path."""
    return _Planner(machine, composites or {}).plan(block)


class _Planner:
    def __init__(self, machine: Machine, composites: Mapping[str, Kernel]) -> None:
        self._machine, self._composites = machine, composites
        self._contractions: dict[Op, Contraction | None] = {}

    def plan(self, block: ir.Block) -> list[Stage]:
        fuser, stages = Fuser(block, self._head), []
        for group in fuser.groups():
            work = self._work(group)
            inputs = fuser.claim(group, work.contraction.operands if work.contraction else None)
            position, reader = fuser.position(group.root), fuser.first_outside_reader(group)
            *packing, own = self._stages(work, inputs)
            stages.append(replace(own, position=position, first_outside_reader=reader))
            stages += [replace(stage, position=position) for stage in packing]
        return stages[::-1]

    def _work(self, group: Group) -> Work:
        if group.head and group.head not in self._contractions:
            self._contractions[group.head] = describe(group.head)
        return Work(group, self._contractions[group.head] if group.head else None, self._machine)

    def _candidates(self, work: Work) -> dict[str, Kernel]:
        """They all fuse as the first does, since the group is formed before one of them is chosen."""
        name = composite_name(work.op)
        table = KERNELS if name is None else {key: k for key, k in self._composites.items() if key == name}
        fitting = {key: kernel for key, kernel in table.items() if kernel.applies(work)}
        return {key: k for key, k in fitting.items() if k.fusion is next(iter(fitting.values())).fusion}

    def _head(self, op: Op) -> Head | None:
        kernel = next(iter(self._candidates(self._work(Group(op, 0, head=op))).values()), None)
        return Head(kernel.fusion, kernel.channels) if kernel else None

    def _stages(self, work: Work, inputs: list[ir.Value]) -> list[Stage]:
        costs = [(kernel.cost(work), name, kernel) for name, kernel in self._candidates(work).items()]
        tile, name, kernel = min(costs, key=lambda entry: entry[0].cycles)
        outputs: tuple[Tensor, ...] = tuple(work.group.root.operation.results)
        if tile.packed is None or kernel.pack is None:
            return [Stage(name, work, tile, tuple(inputs), outputs, kernel.emit)]
        packed = Packed(work.op.result, tile.packed)
        return [
            Stage("pack", work, tile, tuple(inputs), (packed,), kernel.pack),
            Stage(name, work, tile, (*inputs, packed), outputs, kernel.emit),
        ]
