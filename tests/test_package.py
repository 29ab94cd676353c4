"""What gets installed, what is public, and what gets imported."""

import ast
import importlib.util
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

# Adding a name is a promise, and taking one away breaks users.
PUBLIC = {
    "ckptfmt": """
        Checkpoint DType Global Group Manager Optimizer Origin Record Tensor
        AverageReport ConvertReport DiffReport MatchReport ResetReport RunReport ValidationReport
        CheckpointError CheckpointWarning InvalidFileError MixtureError RefusedError StorageError
        UnsupportedError UsageError
        average convert diff fingerprint load match report reset reset_weights save schema validate
    """,
    "ckptfmt.converters": "Format Output Source",
    "ckptfmt.jax": "Restored capture restore resume save",
    "ckptfmt.keras": "Checkpointer Restored capture restore resume save",
    "ckptfmt.lightning": "CheckpointIO ExactResume",
    "ckptfmt.onnx": "initializers save_check",
    "ckptfmt.rules": """
        AddPrefix Drop Move Rules Select StripPrefix dumps read
        Activate
        Add BatchNormAsAffine Broadcast Cast Concatenate Exp Flip FoldBatchNorm FoldWeightNorm
        Interpolate Layout Multiply Pad Reorder
        Reshape Scale Slice Split Take Transpose
    """,
    "ckptfmt.transformers": "Checkpointer latest",
    "ckptfmt.testing": "assert_exact_resume assert_same assert_valid",
    "ckptfmt.torch": """
        Restored ResumableLoader StorageReader StorageWriter capture dump load restore resume save
        to_torch
    """,
}


def sources():
    """Each module's path once installed → its file here."""
    package = {p.relative_to(ROOT).as_posix(): p for p in (ROOT / "ckptfmt").rglob("*.py")}
    converters = (ROOT / "converters").rglob("*.py")
    return package | {f"ckptfmt/{p.relative_to(ROOT).as_posix()}": p for p in converters}


def exported_by(path):
    """Read from the text, since importing would take every framework."""
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return sorted(ast.literal_eval(node.value))
    return None


def test_the_public_names_are_these():
    modules = {
        name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): path
        for name, path in sources().items()
        if "/_" not in name.removesuffix("/__init__.py")
    }
    exported = {module: names for module, path in modules.items() if (names := exported_by(path))}
    assert exported == {module: sorted(names.split()) for module, names in PUBLIC.items()}
    # Deeper down, a module has a plain name if another package imports it, and exports nothing.
    assert {module for module in modules if module.count(".") < 2} == PUBLIC.keys()


def test_nothing_leaks_into_the_public_names():
    public = {n for n in dir(ckptfmt) if n[0] != "_" and type(getattr(ckptfmt, n)) is not type(os)}
    assert public == set(ckptfmt.__all__)


def test_importing_the_package_imports_none_of_its_parts():
    script = "import ckptfmt, sys; assert not any(n.startswith('ckptfmt.') for n in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def existing(*parts):
    """The full names of these modules. One that has been renamed would pass for not imported."""
    names = {f"ckptfmt.{part}" for part in parts}
    assert all(map(importlib.util.find_spec, names))
    return names


def test_inspecting_a_torch_file_imports_nothing_heavy(tmp_path):
    torch.save({"fc.weight": torch.ones(2, dtype=torch.bfloat16)}, tmp_path / "run.pt")
    command = [sys.executable, "-X", "importtime", "-m", "ckptfmt", "inspect", tmp_path / "run.pt"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "onnx", "h5py", "ml_dtypes", "rich"}
    assert not imported & existing("_match", "_reset", "_rules", "_checks.schema")


def test_a_plain_conversion_imports_only_what_it_uses(tmp_path):
    torch.save({"fc.weight": torch.ones(2)}, tmp_path / "run.pt")
    script = "import ckptfmt, sys; ckptfmt.convert(*sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, tmp_path / "run.pt", tmp_path / "run.safetensors"]
    imported = set(subprocess.check_output(command, text=True).split())
    assert "ckptfmt._files.convert" in imported
    assert not imported & {"argparse", "tomllib"}
    assert not imported & existing("_rules.engine", "_model.graph", "_reset")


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
    page = {f"ckptfmt/_report/page.{suffix}" for suffix in ("html", "css", "js")}
    assert names == {*sources(), *page, "ckptfmt/py.typed"}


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
