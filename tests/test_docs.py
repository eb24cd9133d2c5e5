"""Checks that the documentation agrees with the code."""

import json
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = [
    code
    for page in sorted(ROOT.glob("docs/*.md"))
    for code in re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8"))
]


def test_the_options_page_matches_the_declared_options(capsys):
    runpy.run_path(str(ROOT / "docs" / "options.py"))
    assert capsys.readouterr().out == (ROOT / "docs" / "options.md").read_text("utf-8")


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"(?m)^.*pytest.*$", (ROOT / "README.md").read_text("utf-8"))
    assert command in (ROOT / ".ci" / "run").read_text()


@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_python_examples_run(code, moe_directory, capsys):
    exec(code.replace("ibm-granite/granite-3.1-1b-a400m-instruct", moe_directory.as_posix()), {})
    assert capsys.readouterr().out


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)$", page.read_text("utf-8"))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


def test_every_stats_key_has_a_row():
    documented = set()
    for section in (ROOT / "docs" / "stats.md").read_text("utf-8").split("\n## ")[1:]:
        prefix = section.split("`")[1] + "." if section.startswith("`") else ""
        documented |= {prefix + key for key in re.findall(r"(?m)^\| `([\w.]+)` \|", section)}
    keys = json.loads((ROOT / "tests" / "public_interface.json").read_text())["gpu_stats"]
    assert {key.replace(".warm", "") for key in keys} <= documented


def test_the_architecture_page_names_only_existing_code():
    source = "\n".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    identifiers = set(re.findall(r"\w+", source))
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    class_names = {name for text in re.findall(r"`([A-Z][\w.]+)`", page) for name in text.split(".")}
    assert class_names - identifiers == set()
