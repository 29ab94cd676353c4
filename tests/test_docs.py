"""The manual: its examples run, its links lead somewhere, and its reference is complete.

The examples of each page run in order, in a folder that is as the demo leaves it. A Python or
TOML block whose first line is a comment with a file's name is saved as that file.
"""

import ast
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import click
import pytest
import torch
from click.testing import CliRunner

from ckptfmt._cli.commands import cli
from ckptfmt._files import registry

ROOT = Path(__file__).parents[1]
README, REFERENCE = ROOT / "README.md", ROOT / "docs/reference"
MANUAL = [README, *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [*MANUAL, *sorted(ROOT.glob("spec/**/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)

# A public module's file → the page that describes it.
MODULES = {
    "__init__.py": "library.md",
    "onnx.py": "library.md",
    "testing.py": "library.md",
    "rules.py": "rules.md",
    "converters/__init__.py": "plug-ins.md",
    "torch/__init__.py": "adapter-torch.md",
    "keras/__init__.py": "adapter-keras.md",
    "jax/__init__.py": "adapter-jax.md",
    "lightning.py": "adapter-lightning.md",
    "transformers/__init__.py": "../trainers.md",
}

pytestmark = pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def text_of(page):
    return page.read_text("utf-8")


def prose_of(page):
    return BLOCK.sub("", text_of(page))


@pytest.fixture(scope="module")
def demo_files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("demo"))
        with pytest.raises(SystemExit, match=r"^0$"):
            runpy.run_path(str(ROOT / "examples/demo.py"))["main"]()
    return folder


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a folder as pip does, for this test alone."""

    def run(folder):
        pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
        subprocess.run([*pip, "--target", tmp_path / "site", folder], check=True)
        monkeypatch.syspath_prepend(tmp_path / "site")
        registry._plug_ins.cache_clear()

    yield run
    registry._plug_ins.cache_clear()


def check_console(block):
    """A line of "..." stands for any lines. Notes may go unmentioned."""
    for command, expected in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$).*\n)*)", block):
        program, *arguments = shlex.split(command)
        assert program == "ckptfmt", "this example would never run"
        result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
        output = re.sub(r"(?m)^note: .*\n", "", result.output)
        pattern = "(?:.*\n)*".join(map(re.escape, re.split(r"(?m)^\.\.\.\n", expected)))
        assert re.fullmatch(pattern, output), f"$ {command}\n{output}"
        assert result.exit_code == 0 or expected != "...\n", f"$ {command}\n{output}"


def check_shell(block, install):
    """Installing ckptfmt is left to test_package.py, and a target of make need only exist."""
    for line in block.splitlines():
        match shlex.split(line, comments=True):
            case ["make", target, *_]:
                assert f"\n{target}:" in text_of(ROOT / "Makefile")
            case ["pip", "install", path] if found := re.fullmatch(r"\.(?:\[(.*)\])?", path):
                project = tomllib.loads(text_of(ROOT / "pyproject.toml"))["project"]
                extras = found[1].split(",") if found[1] else []
                assert set(extras) <= project["optional-dependencies"].keys()
            case ["pip", "install", path] if path.startswith("./"):
                install(path)
            case _:
                pytest.fail(f"this example would never run: {line}")


@pytest.mark.parametrize("page", [p for p in MANUAL if BLOCK.search(text_of(p))], ids=name_of)
def test_examples(page, demo_files, install, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(demo_files, tmp_path / "work"))
    names = {}
    if page == README:
        names["model"] = torch.nn.Linear(1, 1)
        names["optimizer"] = torch.optim.SGD(names["model"].parameters())
        names["scheduler"] = torch.optim.lr_scheduler.StepLR(names["optimizer"], 1)
    for language, block in BLOCK.findall(text_of(page)):
        if named := re.match(r"# (\S+\.(?:py|toml))\n", block):
            Path(named[1]).parent.mkdir(exist_ok=True)
            Path(named[1]).write_text(block, "utf-8")
        elif language == "python":
            exec(compile(block, page.name, "exec"), names)
        elif language == "console":
            check_console(block)
        else:
            check_shell(block, install)


def links_of(page):
    """The file and the anchor of each link that stays within the project."""
    links = re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose_of(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", sorted({*PAGES, *ROOT.glob("*.md")}), ids=name_of)
def test_links_lead_somewhere(page):
    for file, anchor in links_of(page):
        assert file.exists()
        assert not anchor or anchor in anchors_of(file), f"{name_of(file)}#{anchor}"


def test_pages_that_the_source_names_exist():
    modules = [*ROOT.glob("ckptfmt/**/*.py"), *ROOT.glob("converters/**/*.py")]
    source = "\n".join(map(text_of, modules))
    links = re.findall(r"\b((?:docs|spec)/[\w/-]+\.md)(?:#([\w-]+))?", source)
    assert links
    for path, anchor in links:
        assert (ROOT / path).exists(), path
        assert not anchor or anchor in anchors_of(ROOT / path), f"{path}#{anchor}"


def test_every_page_is_reachable_from_the_readme():
    reached = [README]
    for page in reached:
        reached += {file for file, _ in links_of(page) if file in PAGES} - set(reached)
    assert set(reached) == set(PAGES)


@pytest.mark.parametrize(
    ("index", "folder"),
    [(README, ROOT / "docs"), (REFERENCE / "README.md", REFERENCE)],
    ids=["manual", "reference"],
)
def test_an_index_lists_all_its_pages(index, folder):
    assert set(folder.glob("*.md")) - {index} <= {file for file, _ in links_of(index)}


def code_words(text):
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]*)`", text))))


@pytest.mark.parametrize("name", [None, *cli.commands])
def test_the_reference_has_every_option(name):
    """Under its command's heading, or among the shared ones."""
    sections = dict(
        re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", prose_of(REFERENCE / "commands.md"))
    )
    command = cli.commands[name] if name else cli
    listed = code_words(sections["Shared options"] + (sections[name] if name else ""))
    for option in command.params:
        if isinstance(option, click.Option):
            assert {*option.opts, *getattr(option.type, "choices", ())} <= listed


@pytest.mark.parametrize(("module", "page"), MODULES.items())
def test_the_reference_has_every_public_name(module, page):
    """`__all__` is read from the source, which spares importing each framework."""
    [names] = (
        ast.literal_eval(node.value)
        for node in ast.parse(text_of(ROOT / "ckptfmt" / module)).body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
    )
    assert set(names) <= code_words(prose_of(REFERENCE / page))


def test_the_architecture_names_files_that_exist():
    prose = prose_of(ROOT / "docs/architecture.md")
    paths = re.findall(r"`(\w+(?:/\w+)*/(?:\w+\.py)?)`", prose)
    assert len(paths) > 30
    places = (ROOT, ROOT / "ckptfmt", ROOT / "ckptfmt/_match")
    assert [path for path in paths if not any((place / path).exists() for place in places)] == []
