"""The manual's examples run, and its links lead somewhere."""

import re
import shlex

import pytest

from support.environment import EXAMPLES, ROOT
from support.tools import command

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# test_guides.py runs these.
GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))


def blocks(language):
    """Those that work on the project's examples. The others stand for a reader's own files."""
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
        )
        if "examples/" in code
    ]


@pytest.fixture(autouse=True)
def beside_the_examples(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("code", blocks("sh"))
def test_commands(code, capsys, monkeypatch):
    lines = [shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines()]
    ours = [words[1:] for words in lines if words[:1] == ["lowerdeck"]]
    assert ours
    for arguments in ours:
        outcome = command(capsys, monkeypatch, *arguments)
        assert outcome.status == 0, (arguments, outcome.err)


@pytest.mark.parametrize("code", blocks("python"))
def test_programs(code):
    names = {}
    exec(code, names)
    assert "lowerdeck" in names


@pytest.mark.parametrize("page", PAGES + GUIDES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    prose = re.sub(r"`[^`\n]+`", "", page.read_text())
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        text = (page.parent / file if file else page).read_text()
        headings = [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in re.findall(r"^#+ (.*)", text, re.M)
        ]
        assert not anchor or anchor in headings, f"{file}#{anchor}"
