"""The structure that docs/architecture.md describes, read from the source's text."""

import ast
import re
from collections import defaultdict
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# Each part may import those in the rows below its own.
LAYERS = [
    ["__main__"],
    ["_cli", "lightning", "transformers"],
    ["__init__"],
    ["_in_place", "onnx", "rules", "testing"],
    ["keras"],  # torch is one of its backends.
    ["torch", "jax"],
    ["_live", "_report"],
    ["_checks"],
    ["_match"],
    ["_reset"],
    ["_files"],
    ["_lora"],
    ["_publishing"],
    ["converters", "_optimizers"],
    ["_rules"],
    ["_frameworks"],
    ["_native"],
    ["_storage"],
    ["_model"],
]

# A framework's names → the packages that may compare with them.
HOMES = {
    ("torch", "pytorch"): ("torch", "lightning", "_frameworks.torch", "converters.torch"),
    ("keras", "tensorflow"): ("keras", "_frameworks.keras", "converters.keras"),
    ("flax", "jax", "optax"): ("jax", "_frameworks.flax", "converters.flax", "converters.orbax"),
    ("popart",): ("converters.onnx",),
}
REGISTRIES = ("_files.registry", "_frameworks.registry", "_frameworks.layer_registry", "_in_place")
# torch is one of Keras's backends, which the adapter has to ask for by name.
BACKEND_CHECK = "keras.config.backend()"


@cache
def modules():
    """Each module's name once installed, with `__init__` spelt out → its syntax tree."""
    trees = {}
    for folder, package in (("ckptfmt", ["ckptfmt"]), ("converters", ["ckptfmt", "converters"])):
        paths = sorted((ROOT / folder).rglob("*.py"))
        assert paths, f"there is no {folder}/"
        for path in paths:
            steps = path.relative_to(ROOT / folder).with_suffix("").parts
            trees[".".join([*package, *steps])] = ast.parse(path.read_text("utf-8"))
    return trees


def within(*packages):
    """The modules of these parts of ckptfmt, each of which must exist."""
    names = set()
    for package in packages:
        members = {name for name in modules() if f"{name}.".startswith(f"ckptfmt.{package}.")}
        assert members, f"there is no ckptfmt.{package}"
        names |= members
    return names


def module_of(dotted):
    """The module that a dotted name is, or is in; None if it is none of ours."""
    while dotted:
        for name in (dotted, f"{dotted}.__init__"):
            if name in modules():
                return name
        dotted = dotted.rpartition(".")[0]
    return None


def names_imported(tree, package):
    """Dotted names in import statements, wherever they stand, and in strings that are just one."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would pass unseen"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.JoinedStr | ast.Constant):
            text = ast.unparse(node).removeprefix("f").strip("'\"").replace("{__name__}", package)
            # A string is taken for an import if it leads into a private or a converter's module.
            if re.fullmatch(r"ckptfmt(\.\w+)*\.(_\w+|converters)(\.\w+)*", text):
                yield text


@cache
def imports():
    """Pairs of a module and one of ours that it imports."""
    pairs = set()
    for name, tree in modules().items():
        targets = map(module_of, names_imported(tree, name.removesuffix(".__init__")))
        pairs |= {(name, target) for target in targets if target not in (None, name)}
    return sorted(pairs)


def is_private_to_another(importer, imported):
    """A module or package whose name starts with "_" is for the package that holds it."""
    steps = imported.removesuffix(".__init__").split(".")
    holders = [".".join(steps[:at]) for at, step in enumerate(steps) if step.startswith("_")]
    return not all(importer.startswith(f"{holder}.") for holder in holders)


def cycle_among(pairs):
    """A cycle of modules or of whole packages, or None."""
    graph = defaultdict(set)
    for importer, imported in pairs:
        first, second = importer.split("."), imported.split(".")
        fork = next(
            at for at, steps in enumerate(zip(first, second, strict=False)) if len(set(steps)) > 1
        )
        graph[".".join(first[: fork + 1])].add(".".join(second[: fork + 1]))
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def compared_names(tree):
    """Each string or constant's name, in lower case, that a value is compared with, and where."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare) and BACKEND_CHECK not in ast.unparse(node):
            operands = [node.left, *node.comparators]
        elif isinstance(node, ast.MatchValue):
            operands = [node.value]
        else:
            continue
        for part in (part for operand in operands for part in ast.walk(operand)):
            if isinstance(part, ast.Constant) and isinstance(part.value, str):
                yield part.value.lower(), node.lineno
            elif (name := getattr(part, "id", None) or getattr(part, "attr", "")).isupper():
                yield name.lower(), node.lineno


def test_every_part_has_its_layer():
    parts = {name.split(".")[1] for name in modules()}
    assert parts == {part for layer in LAYERS for part in layer}


def test_imports_point_down():
    depth = {part: row for row, layer in enumerate(LAYERS) for part in layer}
    upwards = []
    for importer, imported in imports():
        first, second = importer.split(".")[1], imported.split(".")[1]
        if first != second and depth[first] >= depth[second]:
            upwards.append((importer, imported))
    assert upwards == []


def test_no_package_imports_a_private_module_of_another():
    assert [pair for pair in imports() if is_private_to_another(*pair)] == []


def test_there_is_no_import_cycle():
    assert cycle_among(imports()) is None


def test_only_adapters_import_a_framework():
    frameworks = {
        "torch",
        "keras",
        "tensorflow",
        "jax",
        "flax",
        "optax",
        "lightning",
        "transformers",
    }
    for name in modules().keys() - within("torch", "keras", "jax", "lightning", "transformers"):
        libraries = {dotted.split(".")[0] for dotted in names_imported(modules()[name], name)}
        assert not libraries & frameworks, name


@pytest.mark.parametrize(("names", "homes"), HOMES.items(), ids=[names[0] for names in HOMES])
def test_a_frameworks_name_is_compared_only_at_home(names, homes):
    strays = [
        f"{module}:{line}"
        for module in sorted(modules().keys() - within(*homes, *REGISTRIES))
        for name, line in compared_names(modules()[module])
        if name in names
    ]
    assert strays == []


def test_only_the_command_line_spells_out_flags():
    """Elsewhere an option goes through `_model.options`, so that Python gets a keyword."""
    strays = []
    for module in sorted(modules().keys() - within("_cli", "_model.options")):
        nodes = list(ast.walk(modules()[module]))
        spellings = [
            n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) == "Spelling"
        ]
        docstrings = [
            n for n in nodes if isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant)
        ]
        allowed = {inner for node in (*spellings, *docstrings) for inner in ast.walk(node)}
        strays += [
            f"{module}:{node.lineno}"
            for node in nodes
            if isinstance(node, ast.Constant)
            and node not in allowed
            and re.search(r"(^|[\s`(])--[a-z]", str(node.value))
        ]
    assert strays == []


def test_each_package_has_its_folder_of_tests():
    packages = {name.split(".")[1] for name in modules() if name.count(".") > 1}
    assert {package.lstrip("_") for package in packages} <= {
        path.name for path in (ROOT / "tests").iterdir() if any(path.rglob("test_*.py"))
    }


def test_the_checks_see_what_they_are_for():
    source = """
def late():
    from ckptfmt.torch import _rng
    deferred("ckptfmt.converters.onnx._writer", "write")
    deferred(f"{__name__}._reader", "read")
    return framework == "Keras" or other is forms.TORCH
"""
    tree = ast.parse(source)
    assert set(map(module_of, names_imported(tree, "ckptfmt.converters.torch"))) == {
        "ckptfmt.torch._rng",
        "ckptfmt.converters.onnx._writer",
        "ckptfmt.converters.torch._reader",
    }
    assert {name for name, _ in compared_names(tree)} == {"keras", "torch"}
    assert is_private_to_another("ckptfmt.keras._rng", "ckptfmt.torch._rng")
    assert not is_private_to_another("ckptfmt.torch._run", "ckptfmt.torch._rng")
    assert cycle_among([("a.b.one", "a.c.two"), ("a.c.three", "a.b.four")])
    with pytest.raises(AssertionError, match="there is no"):
        within("_gone")
