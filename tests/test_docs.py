"""The examples of each page run in order, in a folder with the demo's files."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from ckptfmt._cli.commands import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)

pytestmark = pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning")


@pytest.fixture(scope="module")
def demo_files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("demo"))
        runpy.run_path(str(ROOT / "examples/demo.py"))["prepare"]()
    return folder


def check_console(block):
    """A line of "..." stands for any lines. Notes may go unmentioned."""
    for command, expected in re.findall(
        r"^\$ ckptfmt (.*)\n((?:(?!\$).*\n)*)", block, re.MULTILINE
    ):
        result = CliRunner().invoke(cli, shlex.split(command), catch_exceptions=False)
        output = re.sub(r"(?m)^note: .*\n", "", result.output)
        pattern = "(?:.*\n)*".join(map(re.escape, re.split(r"(?m)^\.\.\.\n", expected)))
        assert re.fullmatch(pattern, output), f"$ ckptfmt {command}\n{output}"


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_examples(page, demo_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(demo_files, tmp_path / "work"))
    names = {}
    if page.name == "README.md":
        names["model"] = torch.nn.Linear(1, 1)
        names["optimizer"] = torch.optim.SGD(names["model"].parameters())
        names["scheduler"] = torch.optim.lr_scheduler.StepLR(names["optimizer"], 1)
    for language, block in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
        elif language == "console":
            check_console(block)
        elif language == "toml":  # Its first line is a comment that names it.
            Path(block.split()[1]).write_text(block)
        else:
            assert re.fullmatch(r"(make .*\n)+", block), "this example would never run"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]+)(?:#([^)]*))?\)", page.read_text()):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / path).read_text())
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings),
        ]
    assert page.name == "README.md" or str(page.relative_to(ROOT)) in PAGES[0].read_text()
