"""Where the command starts. Those that take a bundle must also work where typer and rich are absent."""

import sys
from importlib.util import find_spec

from .core.graph import Error, Unsupported
from .core.system.text import printable
from .core.version import VERSION


def main() -> None:
    if find_spec("typer") and find_spec("rich"):
        from ._cli import main as every_command

        return every_command()
    if sys.argv[1:] == ["--version"]:
        return print(f"lowerdeck {VERSION}")
    from ._bundle import replay
    from ._tuning import command as tune

    try:
        command = {"replay": replay.main, "tune": tune.main}.get("".join(sys.argv[1:2]))
        if command is None:
            raise Unsupported(
                "only `lowerdeck replay` works without typer and rich, and `lowerdeck tune` on a bundle: "
                "pip install typer rich"
            )
        sys.exit(command(sys.argv[2:]))
    except Error as error:
        print(f"lowerdeck: error: {printable(error)}", file=sys.stderr)
        sys.exit(error.exit_status)


if __name__ == "__main__":
    main()
