"""The strings on `main` through which an artifact describes itself to the runtime."""

from itertools import count, takewhile

from iree.compiler import ir

from ...core.graph.signature import ARTIFACT_FORMAT, entry_name
from ...core.targets import BuildInfo


def mains_of(module: ir.Module) -> list[ir.Operation]:
    """One for each shape."""
    symbols, names = ir.SymbolTable(module.operation), (entry_name("main", at) for at in count())
    return [symbols[name].operation for name in takewhile(symbols.__contains__, names)]


def read_reflection(main: ir.Operation, key: str) -> str:
    return main.attributes["iree.reflection"][f"lowerdeck.{key}"].value


def write_reflection(main: ir.Operation, key: str, text: str) -> None:
    strings = {entry.name: entry.attr for entry in main.attributes["iree.reflection"]}
    main.attributes["iree.reflection"] = ir.DictAttr.get(
        strings | {f"lowerdeck.{key}": ir.StringAttr.get(text)}
    )


def describe_artifact(module: ir.Module, build: BuildInfo) -> None:
    """Add, beside the importer's signature, what the runtime must know to run the module."""
    main = ir.SymbolTable(module.operation)["main"]
    write_reflection(main, "format", str(ARTIFACT_FORMAT))
    write_reflection(main, "build", build.to_json())
