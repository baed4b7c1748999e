"""What the benchmark commands share: the peers' environment, child processes and saved results."""

import json
import os
import subprocess
import sys
import venv
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
OUTPUTS = ROOT / "outputs" / "benchmarks"
ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"), "1"
)
PEER_ENVIRONMENT = Path(os.environ.get("PEER_VENV", ROOT / ".venv-peers"))


def on_all_cores(function: Callable[..., None], jobs: list[tuple[Any, ...]]) -> None:
    """For jobs that are not timed, each of which runs a process with `ONE_THREAD`."""
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        list(pool.map(lambda job: function(*job), jobs))


def peer_python(suffix: str) -> str:
    """The peers of `peers<suffix>.txt` get their own virtual environment, made on first use."""
    folder = Path(f"{PEER_ENVIRONMENT}{suffix}")
    python, stamp = folder / "bin" / "python", folder / "installed"
    if not stamp.exists():
        venv.create(folder, with_pip=True)
        packages = ["-r", str(ROOT / "benchmarks" / f"peers{suffix}.txt")]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        stamp.touch()
    return str(python)


def module_call(
    module: str,
    *arguments: Any,
    peer: bool = False,
    suffix: str = "",
    variables: dict[str, str] | None = None,
) -> dict[str, Any]:
    """The arguments with which `subprocess` runs a module, and pipes its output."""
    command = [peer_python(suffix) if peer else sys.executable, "-m", module, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | (variables or {})
    return {
        "args": command,
        "cwd": ROOT,
        "env": environment,
        "stdout": subprocess.PIPE,
        "text": True,
    }


def run_module(module: str, *arguments: Any, **options: Any) -> Any:
    """Runs a module in a new process, and returns the JSON on its last line of output."""
    call = module_call(module, *arguments, **options)
    process = subprocess.run(**call, stderr=subprocess.PIPE, check=False)
    if process.returncode:
        raise RuntimeError(f"{module} failed on {arguments}:\n{process.stderr[-3000:]}")
    return json.loads(process.stdout.splitlines()[-1])


class Results(dict[str, Any]):
    """Written to disk at each change, so that an interrupted run keeps what it has measured."""

    def __init__(self, name: str) -> None:
        self.path = OUTPUTS / f"{name}.json"
        super().__init__(json.loads(self.path.read_text()) if self.path.exists() else {})

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        OUTPUTS.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(self, indent=1))


def write_table(name: str, header: list[str], rows: list[list[Any]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    text = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
    OUTPUTS.mkdir(parents=True, exist_ok=True)
    (OUTPUTS / f"{name}.md").write_text(text)
    print(text)
