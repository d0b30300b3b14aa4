"""Several targets in one module. Each is compiled alone, with its own kernels, and `main` picks by device.

IREE's own way compiles one program for all targets, and CPU kernels and shaders cannot be in one program.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from iree.compiler import ir

from ...core.graph.signature import RECORDING_ENTRY, VARIABLES_ENTRY
from ...core.targets import BuildInfo
from ..ir.ops import create
from .reflection import describe_artifact, read_reflection
from .run import run_iree, single_threaded_context

_DEVICE_IDS = {"cpu": "local*", "vulkan": "vulkan", "cuda": "cuda"}


def combine(parts: Mapping[str, memoryview]) -> memoryview:
    """`parts` are the texts of modules after IREE's `hal` phase, by back end."""
    with single_threaded_context(), ir.Location.unknown():
        whole = _merged({backend: ir.Module.parse(bytes(part)) for backend, part in parts.items()})
        text = whole.operation.get_asm(binary=True)
    return run_iree([text], ["--compile-from=hal"])


def _merged(parts: Mapping[str, ir.Module]) -> ir.Module:
    mains = [ir.SymbolTable(part.operation)["main"].operation for part in parts.values()]
    first, builds = mains[0], [BuildInfo.from_json(read_reflection(main, "build")) for main in mains]
    whole = ir.Module.parse(_selector(list(parts), first.attributes["function_type"].value))
    symbols = ir.SymbolTable(whole.operation)
    symbols["main"].attributes["iree.reflection"] = first.attributes["iree.reflection"]
    build = replace(
        builds[0],
        targets=tuple(build.targets[0] for build in builds),
        kernels=any(build.kernels for build in builds),
        dispatches={build.targets[0].name: cast(int | None, build.dispatches) for build in builds},
        longest_loop=max(build.longest_loop for build in builds),
        extras=tuple(name for build in builds for name in build.extras),
        largest_binding=max(build.largest_binding for build in builds),
        precision="reduced" if any(build.precision == "reduced" for build in builds) else "full",
    )
    describe_artifact(whole, build)
    for backend, part in parts.items():
        symbols[f"{backend}_main"].erase()
        _prefix_symbols(part, backend)
        for op in list(part.body.operations):
            if op.operation.name == "util.initializer":
                _only_on(backend, op.operation)
            whole.body.append(op)
    return whole


def _selector(backends: list[str], signature: ir.FunctionType) -> str:
    arguments = [f"%argument{at}" for at in range(len(signature.inputs))]
    parameters = ", ".join(f"{name}: {type_}" for name, type_ in zip(arguments, signature.inputs))
    results = ", ".join(f"%result{at}" for at in range(len(signature.results)))
    types = ", ".join(map(str, signature.results))
    text = ""
    for backend in backends:
        text += f"""
util.func private @{backend}_main({parameters}) -> ({types})
util.func private @is_{backend}() -> i1 {{
  %zero = arith.constant 0 : index
  %device = hal.devices.get %zero : !hal.device
  %ok, %matches = hal.device.query<%device : !hal.device>
      key("hal.device.id" :: "{_DEVICE_IDS[backend]}") : i1, i1 = false
  util.return %matches : i1
}}"""
    text += f"\nutil.func public @main({parameters}) -> ({types}) attributes {{iree.abi.stub}} {{"
    for backend in backends:
        text += f"""
  %is_{backend} = util.call @is_{backend}() : () -> i1
  cf.cond_br %is_{backend}, ^on_{backend}, ^not_{backend}
^on_{backend}:
  {results.replace("%", f"%{backend}_")} = util.call @{backend}_main({", ".join(arguments)}) : {signature}
  util.return {results.replace("%", f"%{backend}_")} : {types}
^not_{backend}:"""
    return f"""{text}
  %unavailable = arith.constant 14 : i32
  util.status.check_ok %unavailable, "this module needs a device of one of these kinds: {", ".join(backends)}"
  util.unreachable
}}"""


def _prefix_symbols(part: ir.Module, backend: str) -> None:
    entries = (RECORDING_ENTRY.format(backend), VARIABLES_ENTRY.format(backend))
    for op in part.body.operations:
        if "sym_name" in op.attributes and op.attributes["sym_name"].value not in entries:
            old = op.attributes["sym_name"].value
            for user in part.body.operations:
                ir.SymbolTable.replace_all_symbol_uses(old, f"{backend}_{old}", user)
            ir.SymbolTable.set_symbol_name(op, f"{backend}_{old}")
            op.attributes["sym_visibility"] = ir.StringAttr.get("private")


def _only_on(backend: str, initializer: ir.Operation) -> None:
    """Initializers load code and upload weights. Those of the other targets must not run."""
    blocks = initializer.regions[0].blocks
    start, skip = blocks[0], blocks.append()
    with ir.InsertionPoint(skip):
        create("util.return")
    with ir.InsertionPoint(start.create_before()):
        truth = ir.IntegerType.get_signless(1)
        matches = create("util.call", results=[truth], callee=ir.FlatSymbolRefAttr.get(f"is_{backend}"))
        segments = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([1, 0, 0])}
        ir.Operation.create("cf.cond_br", [], [matches.result], segments, [start, skip])
