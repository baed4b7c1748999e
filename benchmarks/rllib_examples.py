"""Loads callbacks from RLlib's own examples, with nothing changed but what their imports mean.

The wheels are downloaded and read. Ray is never imported.
"""

import ast
import subprocess
import sys
import types
import zipfile
from typing import Any

import numpy as np

import kerasrl_cb as rl
from benchmarks.harness import OUTPUTS

WHEELS = OUTPUTS / "ray-wheels"


def _resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    rows, columns = (np.arange(new) * old // new for new, old in zip((height, width), image.shape))  # noqa: B905
    return image[rows][:, columns]


def _one_hot_encoder(space: Any) -> Any:
    return types.SimpleNamespace(transform=lambda index: np.eye(space.n)[index])


# General utilities that the examples take from Ray, and that have nothing to do with callbacks.
_UTILITIES = {
    "resize": _resize,
    "Deprecated": lambda **_: lambda cls: cls,
    "ModelCatalog": types.SimpleNamespace(get_preprocessor_for_space=_one_hot_encoder),
    "VectorMultiAgentEnv": rl.BaseEnv,
    "ResultDict": dict,
    # NumPy has since dropped `float`.
    "np": types.SimpleNamespace(**vars(np), float=float),
}


def _source(version: str, path: str) -> str:
    if not list(WHEELS.glob(f"ray-{version}-*.whl")):
        # The older releases have no wheel for later Pythons.
        options = ["--no-deps", "--only-binary=:all:", "--python-version=3.11", "--dest", WHEELS]
        subprocess.run(
            [sys.executable, "-m", "pip", "download", "-q", f"ray=={version}", *options], check=True
        )
    with zipfile.ZipFile(next(WHEELS.glob(f"ray-{version}-*.whl"))) as wheel:
        return wheel.read(f"ray/rllib/examples/{path}.py").decode()


def _names_bound_by(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [(alias.asname or alias.name).split(".")[0] for alias in node.names]
    if isinstance(node, ast.Assign):
        return [target.id for target in node.targets if isinstance(target, ast.Name)]
    return [node.name] if isinstance(node, ast.ClassDef | ast.FunctionDef) else []


def load(version: str, path: str, name: str, **command_line: object) -> Any:
    """The class `name`, with the definitions that it uses, and none of the script around it."""
    statements = ast.parse(_source(version, path)).body
    definitions = {bound: node for node in statements for bound in _names_bound_by(node)}
    scope: dict[str, Any] = {"args": types.SimpleNamespace(**command_line), "__name__": path}
    begun = set(scope)

    def define(name: str) -> None:
        if name in begun or name not in definitions:
            return
        begun.add(name)
        node = definitions[name]
        if name in _UTILITIES:
            scope[name] = _UTILITIES[name]
        elif isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "ray":
            homes = [home for home in (rl, rl.callbacks, rl.rllib) if hasattr(home, name)]
            scope[name] = getattr(homes[0], name) if homes else None
        else:
            for used in ast.walk(node):
                if isinstance(used, ast.Name):
                    define(used.id)
            exec(compile(ast.Module([node], []), path, "exec"), scope)

    define(name)
    return scope[name]
