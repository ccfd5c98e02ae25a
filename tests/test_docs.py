import re
import shlex
import shutil

import pytest

import t2t_jax
from t2t_jax.cli.parser import make_parser
from t2t_jax.config import presets
from tests.support import ROOT

PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(language, page):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks("python", page)])
def test_python_examples_run(page, trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path / "runs" / "demo")
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks("python", page):
        exec(block, names)
    assert names["t2t_jax"] is t2t_jax


def test_commands_in_the_docs_parse():
    scripts = "".join(block.replace("\\\n", " ") for page in PAGES for block in blocks("(?:sh|bash)", page))
    commands = re.findall(r"(?:^|\| )t2t-jax ([^|<>\n]*)", scripts, re.MULTILINE)
    assert len({make_parser().parse_args(shlex.split(line, comments=True)).command for line in commands}) > 8


def test_every_setting_preset_and_export_is_documented():
    assert [
        name for name in [*t2t_jax.Config().flat(), *presets()] if f"`{name}`" not in PAGES["configuration.md"]
    ] == []
    assert [name for name in t2t_jax.__all__ if not re.search(rf"`{name}\b", PAGES["library.md"])] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    folder = ROOT if page == "README.md" else ROOT / "docs"
    assert [link for link in re.findall(r"\]\((?!https:|#)([^)#]+)", PAGES[page]) if not (folder / link).exists()] == []
