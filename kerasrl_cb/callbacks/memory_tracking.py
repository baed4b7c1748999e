"""`MemoryTrackingCallbacks`: finds the line that leaks."""

import tracemalloc

import psutil

from kerasrl_cb.callbacks.hooks import DefaultCallbacks
from kerasrl_cb.callbacks.protocols import EpisodeView

_SITES_PER_EPISODE = 10
_MAX_SITES = 50


class MemoryTrackingCallbacks(DefaultCallbacks):
    """Adds the process's size and the ten largest allocation sites to each episode's metrics.

    The keys are `tracemalloc/<file>:<line>/size` (KiB) and `/count`, and `tracemalloc/worker/rss`,
    `/vms` and `/data` (bytes). Tracing slows Python several times over, so use it only to debug.
    Once 50 sites have had keys, a new one gets keys only if it is the largest of all.
    """

    def __init__(self) -> None:
        super().__init__()
        self._started_tracing = False
        self._sites: set[str] = set()

    def on_episode_created(self) -> None:  # type: ignore[override]
        if not tracemalloc.is_tracing():
            tracemalloc.start()
            self._started_tracing = True

    def on_episode_end(self, *, episode: EpisodeView | Exception, **_: object) -> None:
        if isinstance(episode, BaseException) or not tracemalloc.is_tracing():
            return
        statistics = tracemalloc.take_snapshot().statistics("lineno")
        for rank, statistic in enumerate(statistics[:_SITES_PER_EPISODE]):
            site = str(statistic.traceback)
            if len(self._sites) < (_MAX_SITES if rank else 2 * _MAX_SITES):
                self._sites.add(site)
            if site in self._sites:
                episode.custom_metrics[f"tracemalloc/{site}/size"] = statistic.size / 1024
                episode.custom_metrics[f"tracemalloc/{site}/count"] = statistic.count
        memory = psutil.Process().memory_info()._asdict()
        for name in memory.keys() & {"rss", "vms", "data"}:
            episode.custom_metrics[f"tracemalloc/worker/{name}"] = memory[name]

    def release_resources(self) -> None:
        if self._started_tracing:
            tracemalloc.stop()
            self._started_tracing = False
