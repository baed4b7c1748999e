"""The package's folders import in one direction only."""

import ast

import pytest

from tests.support import ROOT

ORDER = [
    "utils",
    "spaces",
    "data",
    "compute",
    "envs",
    "networks",
    "callbacks",
    "sampling",
    "remote",
    "learning",
    "training",
    "policy",
    "algorithms",
    "evaluation",
]
PACKAGE = ROOT / "kerasrl_cb"


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_folder_has_its_place():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(ORDER)


@pytest.mark.parametrize("folder", ORDER)
def test_a_folder_imports_only_those_before_it(folder):
    allowed = ORDER[: ORDER.index(folder) + 1]
    for path in (PACKAGE / folder).glob("*.py"):
        for module in imported_modules(path):
            package, *rest = module.split(".")
            assert package != "kerasrl_cb" or rest[0] in allowed, f"{path.name} imports {module}"


def test_private_modules_are_imported_in_these_files_only():
    private = ("keras.src", "tensorflow.python", "ray._")
    files = {
        p.name
        for p in PACKAGE.rglob("*.py")
        if any(m.startswith(private) for m in imported_modules(p))
    }
    assert files == {"private_tensorflow.py", "private_keras.py", "local_ray.py"}
