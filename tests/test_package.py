"""What gets installed, what gets imported, and in which direction."""

import ast
import os
import shutil
import subprocess
import sys
import zipfile
from graphlib import TopologicalSorter
from pathlib import Path

import onnx
import pytest
import torch

import ckptfmt

ROOT = Path(__file__).parents[1]

# A layer → those that it may import, besides itself. "__init__" is `ckptfmt` itself.
BELOW = {"_model": set(), "_storage": {"_model"}, "_native": {"_model", "_storage"}}
# The operations reach the converters only by name, through the registry.
BELOW["converters"] = BELOW["_ops"] = {"_model", "_storage", "_native"}
CORE = {"_model", "_storage", "_native", "_ops"}
BELOW |= {
    **dict.fromkeys(("__init__", "rules", "testing"), CORE),
    **dict.fromkeys(("jax", "onnx", "torch"), CORE | {"converters"}),
    "keras": CORE | {"converters", "torch"},  # torch is one of its backends.
    "lightning": CORE | {"__init__", "converters", "torch"},
    "_cli": CORE | {"__init__"},
    "__main__": {"_cli"},
}

# Adding a name is a promise, and taking one away breaks users.
PUBLIC = {
    "ckptfmt": """
        Checkpoint DType Global Group Manager Optimizer Origin Record Tensor
        ConvertReport DiffReport MatchReport ResetReport ValidationReport
        CheckpointError CheckpointWarning InvalidFileError RefusedError StorageError
        UnsupportedError UsageError
        convert diff fingerprint load match reset reset_weights save schema validate
    """,
    "ckptfmt.converters": "Format Output Source",
    "ckptfmt.jax": "Restored capture restore save",
    "ckptfmt.keras": "Restored capture restore save",
    "ckptfmt.lightning": "CheckpointIO ExactResume",
    "ckptfmt.onnx": "initializers",
    "ckptfmt.rules": """
        AddPrefix Drop Move Rules Select StripPrefix dumps read
        Add Broadcast Cast Concatenate Exp Flip FoldBatchNorm FoldWeightNorm Layout Pad Reorder
        Reshape Scale Slice Split Take Transpose
    """,
    "ckptfmt.testing": "assert_exact_resume assert_same assert_valid",
    "ckptfmt.torch": "Restored ResumableLoader StorageReader StorageWriter capture restore save",
}


def sources():
    """Each module's path once installed → its file here."""
    own = {p.relative_to(ROOT).as_posix(): p for p in (ROOT / "ckptfmt").rglob("*.py")}
    converters = (ROOT / "converters").rglob("*.py")
    return own | {f"ckptfmt/{p.relative_to(ROOT).as_posix()}": p for p in converters}


def layers_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which would pass unseen"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for package, layer, *_ in (f"{name}.".split(".") for name in names):
            if package == "ckptfmt":
                yield layer if layer in BELOW else "__init__"


def test_imports_point_one_way():
    TopologicalSorter(BELOW).prepare()  # The table itself has no cycle.
    wrong = []
    for name, path in sources().items():
        layer = name.split("/")[1].removesuffix(".py")
        wrong += [(name, own) for own in set(layers_imported_by(path)) - BELOW[layer] - {layer}]
    assert wrong == []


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
    # A format's module has a plain name for the registry's sake, and exports nothing.
    plain = {module for module in modules if not module.startswith("ckptfmt.converters.")}
    assert plain == PUBLIC.keys()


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


def test_a_plain_conversion_imports_only_what_it_uses(tmp_path):
    torch.save({"fc.weight": torch.ones(2)}, tmp_path / "run.pt")
    script = "import ckptfmt, sys; ckptfmt.convert(*sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, tmp_path / "run.pt", tmp_path / "run.safetensors"]
    imported = set(subprocess.check_output(command, text=True).split())
    assert "ckptfmt._files.convert" in imported
    assert not imported & {"argparse", "tomllib"}
    assert not imported & {"ckptfmt._rules.engine", "ckptfmt._model.graph"}


def test_handovers_know_nothing_of_resets():
    for path in (ROOT / "ckptfmt/_ops/handover").glob("*.py"):
        assert "_ops.reset" not in path.read_text()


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
