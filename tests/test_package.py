"""What gets installed, what gets imported, and in which direction."""

import ast
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import onnx
import pytest
import torch

import ckptfmt

ROOT = Path(__file__).parents[1]

# A layer → the layers that it may import, besides itself.
BELOW = {"_model": set(), "_storage": {"_model"}, "_native": {"_model", "_storage"}}
BELOW["converters"] = BELOW["_ops"] = {"_model", "_storage", "_native"}


def sources():
    """Each module's path once installed → its file here."""
    own = {p.relative_to(ROOT).as_posix(): p for p in (ROOT / "ckptfmt").rglob("*.py")}
    converters = (ROOT / "converters").rglob("*.py")
    return own | {f"ckptfmt/{p.relative_to(ROOT).as_posix()}": p for p in converters}


def test_imports_point_one_way():
    wrong = []
    for name, path in sources().items():
        layer = name.split("/")[1]
        for node in ast.walk(ast.parse(path.read_text())) if layer in BELOW else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = (
                    [node.module]
                    if isinstance(node, ast.ImportFrom)
                    else [a.name for a in node.names]
                )
                inner = {[*m.split("."), ""][1] for m in modules if m.split(".")[0] == "ckptfmt"}
                wrong += [(name, other) for other in inner - BELOW[layer] - {layer}]
    assert wrong == []


def test_nothing_leaks_into_the_public_names():
    public = {n for n in dir(ckptfmt) if n[0] != "_" and type(getattr(ckptfmt, n)) is not type(os)}
    assert public == set(ckptfmt.__all__)


def test_importing_the_package_imports_none_of_its_parts():
    script = "import ckptfmt, sys; assert not any(n.startswith('ckptfmt.') for n in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_inspecting_a_torch_file_imports_nothing_heavy(tmp_path):
    torch.save({"fc.weight": torch.ones(2, dtype=torch.bfloat16)}, tmp_path / "run.pt")
    command = [sys.executable, "-X", "importtime", "-m", "ckptfmt", "inspect", tmp_path / "run.pt"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "onnx", "h5py", "ml_dtypes", "rich"}
    assert not imported & {f"ckptfmt._ops.{name}" for name in ("match", "reset", "rules", "schema")}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of the sdist, from a copy of the tree."""
    copy = tmp_path_factory.mktemp("build") / "tree"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, copy, symlinks=True, ignore=ignored)
    command = [sys.executable, "-m", "build", "--no-isolation"]
    subprocess.run(command, cwd=copy, capture_output=True, check=True)
    return next(copy.glob("dist/*.whl"))


def test_the_wheel_holds_the_tree(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert names == {*sources(), "ckptfmt/py.typed"}


def test_the_wheel_converts_without_torch(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    (tmp_path / "torch.py").write_text("raise ImportError('there is no torch')")
    torch.save({"fc.weight": torch.ones(2)}, tmp_path / "run.pt")
    script = (
        "import ckptfmt, os, sys; ckptfmt.convert('run.pt', 'run.onnx');"
        "assert sys.modules['ckptfmt.converters'].__file__.startswith(os.getcwd())"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert [t.name for t in onnx.load(tmp_path / "run.onnx").graph.initializer] == ["fc.weight"]
