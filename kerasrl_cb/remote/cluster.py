"""Finds a Ray to run on: the one that is running, the one at `RAY_ADDRESS`, or a new local one."""

import contextlib
import importlib.util
import logging
import os
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from kerasrl_cb.remote.local_ray import local_ray, sigterm_handler_kept
from kerasrl_cb.utils.arguments import import_extra

_BYTES_PER_WORKER = 500_000_000
_OBJECT_STORE_BYTES = 1_000_000_000
# Ray takes a moment to count the CPU of a killed worker as free.
_SECONDS_TO_FREE_A_CPU = 5.0
_ONE_THREAD_NO_GPU = {
    **dict.fromkeys(("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"), "1"),
    "CUDA_VISIBLE_DEVICES": "-1",
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}


class _Connection:
    """Runs in one process share a connection, and the last to leave closes what we opened."""

    users = 0
    is_private = False
    resources = contextlib.ExitStack()


class Cluster:
    def __init__(self, num_workers: int) -> None:
        if importlib.util.find_spec("ray") is None:
            import_extra("ray", "ray")
        if not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
            _Connection.is_private = os.environ.get("RAY_ADDRESS", "") in ("", "local")
            self._refuse_unless_memory_for(num_workers)
            self._connect()
        self.ray: Any = sys.modules["ray"]
        _Connection.users += 1
        # Inside a placement group, as in a Tune trial, the workers belong in that group.
        self._group = self.ray.util.get_current_placement_group()
        # On our own Ray, workers may outnumber cores: that pays when an env mostly waits.
        self._reserves_cpus = not _Connection.is_private
        if self._group is not None and self._free_cpus() < num_workers:
            # The caller holds the group's CPUs, and mostly waits while the workers sample.
            self._reserves_cpus = False
        if not self.has_room(num_workers, wait=True):
            free = self._free_cpus()
            self.leave()
            raise ValueError(
                f"num_workers={num_workers} needs {num_workers} CPUs, but the Ray cluster has "
                f"{free:g} free. Lower `num_workers`, or add nodes first."
            )

    @staticmethod
    def _refuse_unless_memory_for(num_workers: int) -> None:
        free = psutil.virtual_memory().available
        if _Connection.is_private and num_workers * _BYTES_PER_WORKER > free:
            raise ValueError(
                f"num_workers={num_workers} needs about "
                f"{num_workers * _BYTES_PER_WORKER / 1e9:.0f} GB, "
                f"but this machine has {free / 1e9:.0f} GB free, and {os.cpu_count()} CPUs. Lower "
                "`num_workers`, or join a cluster with RAY_ADDRESS."
            )

    @staticmethod
    def _connect() -> None:
        if _Connection.is_private:
            store = min(_OBJECT_STORE_BYTES, psutil.virtual_memory().available // 8)
            _Connection.resources.enter_context(
                local_ray(num_cpus=0, num_gpus=0, object_store_memory=store)
            )
        else:
            ray = import_extra("ray", "ray")
            _Connection.resources.enter_context(sigterm_handler_kept())
            ray.init(logging_level=logging.ERROR)
            _Connection.resources.callback(ray.shutdown)

    def _free_cpus(self) -> float:
        name = "CPU" if self._group is None else f"CPU_group_{self._group.id.hex()}"
        return self.ray.available_resources().get(name, 0.0)

    def has_room(self, num_workers: int, *, wait: bool) -> bool:
        deadline = time.monotonic() + wait * _SECONDS_TO_FREE_A_CPU
        while self._reserves_cpus and self._free_cpus() < num_workers:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.1)
        return True

    def start_actor(self, cls: type) -> Any:
        variables = dict(_ONE_THREAD_NO_GPU)
        if _Connection.is_private:
            variables |= dict.fromkeys(("HOME", "USERPROFILE"), str(Path.home()))
            variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        options = {"num_cpus": int(self._reserves_cpus), "runtime_env": {"env_vars": variables}}
        if self._group is not None:
            strategies = self.ray.util.scheduling_strategies
            options["scheduling_strategy"] = strategies.PlacementGroupSchedulingStrategy(
                self._group
            )
        return self.ray.remote(cls).options(**options).remote()

    def leave(self) -> None:
        _Connection.users -= 1
        if not _Connection.users:
            _Connection.is_private = False
            _Connection.resources.close()
