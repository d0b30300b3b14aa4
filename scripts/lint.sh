#!/usr/bin/env bash
# ruff on all code, mypy on the source.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
ruff check .
ruff format --check .

# mypy does not follow setuptools' package-dir, so it gets the installed layout as a tree of links.
tree=$(mktemp -d)
trap 'rm -rf "$tree"' EXIT
mkdir "$tree/lowerdeck"
ln -s "$root"/lowerdeck/* "$root"/{core,importers,oracle,pipelines,runtime} "$tree/lowerdeck/"
ln -s "$root/scripts" "$tree/scripts"
cd "$tree"
MYPYPATH=scripts/bench:scripts/fuzz:scripts mypy --config-file "$root/pyproject.toml" --cache-dir "$root/.mypy_cache" \
    --explicit-package-bases lowerdeck $(find scripts/ -name '*.py')
