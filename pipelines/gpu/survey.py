"""What tuning needs to know of a module's stages, without writing a kernel."""

from typing import NamedTuple

from iree.compiler import ir

from ...core.targets.gpus import Gpu
from ..ir.ops import blocks
from .plan import plan


class StageOutline(NamedTuple):
    key: str
    # The source op that it is named after, and all those that it has a share of.
    op: str
    sources: frozenset[str]
    # Their names, cheapest first.
    tiles: tuple[str, ...]


def outline_stages(module: ir.Module, gpu: Gpu, is_reduced: bool) -> list[StageOutline]:
    return [
        StageOutline(
            stage.key,
            stage.work.op.source_name,
            frozenset(op.source_name for op in stage.work.ops),
            tuple(dict.fromkeys(tile.name for tile in stage.tiles)),
        )
        for block in blocks(module.operation)
        for stage in plan(block, gpu, is_reduced)
    ]
