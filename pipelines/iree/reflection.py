"""The strings on `main` through which an artifact describes itself to the runtime."""

import json

from iree.compiler import ir


def read_reflection(main: ir.Operation, key: str) -> str:
    return main.attributes["iree.reflection"][f"lowerdeck.{key}"].value


def write_reflection(main: ir.Operation, key: str, text: str) -> None:
    strings = {entry.name: entry.attr for entry in main.attributes["iree.reflection"]}
    main.attributes["iree.reflection"] = ir.DictAttr.get(
        strings | {f"lowerdeck.{key}": ir.StringAttr.get(text)}
    )


def update_build(module: ir.Module, **facts: object) -> None:
    main = ir.SymbolTable(module.operation)["main"]
    write_reflection(main, "build", json.dumps(json.loads(read_reflection(main, "build")) | facts))
