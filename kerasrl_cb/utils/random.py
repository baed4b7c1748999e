"""Random streams that leave the global generators alone."""

import contextlib
import random
import threading
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

_global_generator_lock = threading.RLock()


class RandomStreams:
    """One generator per purpose, so that drawing for one purpose never shifts another."""

    def __init__(self, seed: int | None) -> None:
        self._streams: dict[str, np.random.Generator] = {}
        self.reseed(seed)

    def reseed(self, seed: int | None) -> None:
        # Like an unseeded Keras layer, so that `keras.utils.set_random_seed` reaches it.
        with _global_generator_lock:
            self.entropy = random.getrandbits(128) if seed is None else int(seed)
        # In place, since others hold these generators.
        for purpose, stream in self._streams.items():
            stream.bit_generator.state = self._fresh(purpose).bit_generator.state

    def _fresh(self, purpose: str) -> np.random.Generator:
        key = (zlib.crc32(purpose.encode()),)
        return np.random.default_rng(np.random.SeedSequence(self.entropy, spawn_key=key))

    def __getitem__(self, purpose: str) -> np.random.Generator:
        if purpose not in self._streams:
            self._streams[purpose] = self._fresh(purpose)
        return self._streams[purpose]

    def draw_seed(self, purpose: str) -> int:
        # Half of int32's range leaves room for envs that add their index to it.
        return int(self[purpose].integers(2**30))

    def get_state(self) -> dict[str, Any]:
        states = {name: stream.bit_generator.state for name, stream in self._streams.items()}
        return {"entropy": self.entropy, "streams": states}

    def set_state(self, state: dict[str, Any]) -> None:
        self.reseed(state["entropy"])
        for name, stream_state in state["streams"].items():
            self[name].bit_generator.state = stream_state


@contextlib.contextmanager
def python_random_seeded(seed: int) -> Iterator[None]:
    """Unseeded Keras layers draw their seeds from Python's global generator."""
    with _global_generator_lock:
        state = random.getstate()
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(state)
