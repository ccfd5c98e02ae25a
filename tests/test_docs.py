import ast
import doctest
import inspect
import re
import runpy
import shlex
import shutil

import pytest

import t2t_jax
from t2t_jax.cli.parser import make_parser
from t2t_jax.config import presets
from t2t_jax.data.datasets.demo import demo_pairs
from tests.support import ROOT, write_corpus

PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
ALL_PAGES = PAGES | {"CHANGELOG.md": (ROOT / "CHANGELOG.md").read_text()}


def blocks(language, page):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


@pytest.mark.slow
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


def test_the_api_reference_is_that_of_todays_docstrings():
    reference = runpy.run_path(str(ROOT / "scripts" / "api_reference.py"))["reference"]
    assert PAGES["api.md"] == reference(), "run: python scripts/api_reference.py"


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in t2t_jax.__all__ if ">>> " in (getattr(t2t_jax, name).__doc__ or "")])
def test_examples_in_docstrings_run(name):
    value, runner = getattr(t2t_jax, name), doctest.DocTestRunner()
    names = vars(inspect.getmodule(value)) | {name: value}
    outcome = runner.run(doctest.DocTestParser().get_doctest(value.__doc__, names, name, None, None))
    assert outcome.attempted > 0 and outcome.failed == 0


def test_no_example_or_page_uses_a_private_name():
    programs = [file.read_text() for file in (ROOT / "examples").glob("*.py")]
    used = set()
    for program in [*programs, *(block for page in PAGES for block in blocks("python", page))]:
        for node in ast.walk(ast.parse(program)):
            if isinstance(node, ast.Import):
                used |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                used |= {f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                used.add(f"{node.value.id}.{node.attr}")
    ours = {name.removeprefix("t2t_jax.") for name in used if name.startswith("t2t_jax.")}
    assert "train" in ours and ours <= set(t2t_jax.__all__)


@pytest.mark.slow
def test_the_recipes_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pairs = demo_pairs("train")[:200]
    for number, name in enumerate(("general", "medical", "news", "french")):
        write_corpus(tmp_path, pairs[40 * number :][:40], name)
    for name in ("dev", "medical-dev"):
        write_corpus(tmp_path, 4, name)
    (tmp_path / "french.fr").write_text((tmp_path / "french.de").read_text().upper())
    page = PAGES["recipes.md"]
    for name, text in re.findall(r"as `(\w+\.toml)`:\n\n```toml\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text)
    shorter = ["train.steps=30", "train.batch_tokens=256", "train.warmup_steps=5", "data.max_length=64"]
    shorter += ["train.eval_every=15"]
    smaller = ["model.num_layers=1", "model.d_model=16", "model.d_ff=16", "vocab.size=400", "decode.beam_size=1"]
    smaller += ["decode.max_extra_length=0", "train.learning_rate=0.03"]
    for line in "".join(blocks("sh", "recipes.md")).replace("\\\n", " ").splitlines():
        _, *command = shlex.split(line)
        settings = [] if command[0] != "train" else shorter if "--init-from" in command else shorter + smaller
        cli(*command, *(f"--set={setting}" for setting in settings))
    assert t2t_jax.load("runs/back").vocabulary.tags == ("<bt>",)
    assert t2t_jax.load("runs/student").config.model.decoder_layers == 1
    assert (tmp_path / "dev.fr").read_text().count("\n") == 4


@pytest.mark.parametrize("page", ALL_PAGES)
def test_links_lead_somewhere(page):
    folder = ROOT if page in ("README.md", "CHANGELOG.md") else ROOT / "docs"
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", ALL_PAGES[page]):
        target = folder / (file or page)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
