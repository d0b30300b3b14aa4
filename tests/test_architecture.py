"""Which folder may import which."""

import ast
import subprocess
import sys

import pytest

from support.environment import ROOT

MAY_IMPORT = {
    "core": set(),
    "importers": {"core", "iree.compiler"},
    "oracle": {"core"},
    "pipelines": {"core", "iree.compiler"},
    "runtime": {"core", "iree.runtime"},
}


def imported_modules(path):
    package = ["lowerdeck", *path.relative_to(ROOT).parent.parts]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_what_it_may(folder):
    reached = {}
    for path in (ROOT / folder).rglob("*.py"):
        for module in imported_modules(path):
            top, *rest = module.split(".")
            if top in ("lowerdeck", "iree"):
                reached[rest[0] if top == "lowerdeck" else f"iree.{rest[0]}"] = path
    assert reached
    assert {name: path for name, path in reached.items() if name not in {folder, *MAY_IMPORT[folder]}} == {}


def test_importing_the_package_loads_neither_the_compiler_nor_the_command_line(tmp_path):
    program = (
        "import sys, lowerdeck; print([m for m in ('iree.compiler', 'typer', 'rich') if m in sys.modules])"
    )
    finished = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert finished.stdout.strip() == "[]", finished.stderr
