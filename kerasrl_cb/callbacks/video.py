"""`VideoRecorder`: films validation episodes."""

from pathlib import Path
from typing import Any

from kerasrl_cb.callbacks.hooks import DefaultCallbacks
from kerasrl_cb.callbacks.protocols import EpisodeView, WorkerView
from kerasrl_cb.envs.base import BaseEnv
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.files import PathLike


class VideoRecorder(DefaultCallbacks):
    """Saves the first episodes of each validation or evaluation as MP4 files.

    The env must render pictures: pass `env_config={"render_mode": "rgb_array"}`. Files are named
    `step-<timestep>-episode-<n>.mp4`.

    Args:
        directory: where the files go.
        episodes: how many episodes of each evaluation to film.
    """

    def __init__(self, directory: PathLike, episodes: int = 1) -> None:
        super().__init__()
        arguments.import_extra("moviepy", "video")
        self.directory = Path(directory)
        self.episodes = arguments.positive_count("episodes", episodes)
        self._filmed = 0
        self._timestep: int | None = None
        self._films: dict[int, tuple[int, list[Any]]] = {}

    def on_episode_start(self, *, worker: WorkerView, episode: EpisodeView, **kwargs: Any) -> None:
        if not worker.in_evaluation:
            return
        if worker.timestep != self._timestep:
            self._timestep, self._filmed = worker.timestep, 0
        if self._filmed < self.episodes and worker.worker_index <= 1:
            self._films[episode.episode_id] = (self._filmed, [])
            self._filmed += 1
            self.on_episode_step(episode=episode, **kwargs)

    def on_episode_step(
        self, *, episode: EpisodeView, base_env: BaseEnv, env_index: int, **_: object
    ) -> None:
        if episode.episode_id in self._films:
            env = base_env.envs[env_index] if base_env.envs else None
            if (
                env is None
                or not hasattr(env, "render")
                or getattr(env, "render_mode", None) != "rgb_array"
            ):
                raise ValueError(
                    "VideoRecorder needs separate envs that render pictures. Pass "
                    'env_config={"render_mode": "rgb_array"}, or such an env as `validation_env`.'
                )
            self._films[episode.episode_id][1].append(env.render().copy())

    def on_episode_end(
        self, *, episode: EpisodeView, base_env: BaseEnv, env_index: int, **_: object
    ) -> None:
        if film := self._films.pop(getattr(episode, "episode_id", -1), None):
            save_video = arguments.import_extra("gymnasium.utils.save_video", "video").save_video
            metadata = getattr(base_env.envs[env_index], "metadata", {})
            save_video(
                film[1],
                str(self.directory),
                episode_trigger=lambda _: True,
                name_prefix=f"step-{self._timestep}",
                episode_index=film[0],
                fps=metadata.get("render_fps", 30),
            )

    def release_resources(self) -> None:
        self._timestep = None
        self._films.clear()
