"""Starts a Ray that listens on loopback only and contacts no other address.

A plain `ray.init()` listens on the machine's outside address. Even with usage statistics off, it
also queries cloud metadata addresses, unless it finds a cluster file in the home folder.

This file imports nothing of the package, so that programs without TensorFlow can run it too.
"""

import contextlib
import logging
import os
import secrets
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

_LISTENS_OUTSIDE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_SECONDS_TO_EXIT = 3


@contextlib.contextmanager
def isolated_environment() -> Iterator[Callable[[], None]]:
    """Sets the variables that Ray's processes must inherit. Yields a way to unset them early."""
    with tempfile.TemporaryDirectory(prefix="ray-home-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "HOME": home,
            "USERPROFILE": home,
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_USAGE_STATS_ENABLED": "0",
            _LISTENS_OUTSIDE: "0",
            # Ray would keep its token under HOME, where workers, with the real one, cannot find it.
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        # Ray points the program's `breakpoint()` at its own debugger, and never points it back.
        before = {name: os.environ.get(name) for name in (*variables, "PYTHONBREAKPOINT")}

        def restore() -> None:
            for name, value in before.items():
                os.environ.pop(name, None)
                os.environ.update({} if value is None else {name: value})

        os.environ.update(variables)
        try:
            yield restore
        finally:
            restore()


@contextlib.contextmanager
def sigterm_handler_kept() -> Iterator[None]:
    """`ray.init` installs a handler of its own, and `ray.shutdown` leaves it there."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        # Only the main thread may set one, and then Ray's has not been set either.
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def local_ray(**options: Any) -> Iterator[None]:
    """A private Ray for the length of the block. None of its processes outlives it."""
    default = os.environ.get(_LISTENS_OUTSIDE, str(int(sys.platform == "linux")))
    with sigterm_handler_kept(), isolated_environment() as restore_environment:
        import ray
        from ray._private import ray_constants
        from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

        # Ray reads the variable once, and the program may have imported it already.
        ray_constants.ENABLE_RAY_CLUSTER = False
        AuthenticationTokenLoader.instance().reset_cache()
        me = psutil.Process()
        earlier, started = set(me.children()), []
        try:
            try:
                ray.init(
                    address="local", include_dashboard=False, logging_level=logging.ERROR, **options
                )
            finally:
                started = [child for child in me.children() if child not in earlier]
            restore_environment()
            yield
        finally:
            processes = [p for root in started for p in _family(root)]
            ray.shutdown()
            ray_constants.ENABLE_RAY_CLUSTER = default.lower() in ("1", "true")
            AuthenticationTokenLoader.instance().reset_cache()
            _end(processes)


def _family(root: psutil.Process) -> list[psutil.Process]:
    try:
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _end(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=_SECONDS_TO_EXIT)
