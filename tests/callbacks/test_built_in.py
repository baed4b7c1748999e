import inspect
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from moviepy import VideoFileClip

import kerasrl_cb as rl
from kerasrl_cb.callbacks.re3 import nearest_distances
from tests.envs_with_known_answers import Counter
from tests.support import SPACES, TrainBatches, adds, fit, small_ppo


class Leaky(Counter):
    def step(self, action):
        vars(self).setdefault("leak", []).append(bytes(200_000))
        return super().step(action)


def test_memory_tracking_points_at_the_leak():
    logs = fit(
        rl.RandomPolicy(rollout_fragment_length=10), Leaky, rl.callbacks.MemoryTrackingCallbacks
    ).history
    sizes = {key: values[0] for key, values in logs.items() if key.endswith("/size_max")}
    assert (
        max(sizes, key=sizes.get)
        == f"tracemalloc/{__file__}:{inspect.getsourcelines(Leaky)[1] + 2}/size_max"
    )
    assert logs["tracemalloc/worker/rss_mean"][0] > 1e6
    assert not tracemalloc.is_tracing()


def test_memory_tracking_survives_a_failed_episode():
    class Broken(Counter):
        def step(self, action):
            raise OSError("broken")

    with pytest.raises(OSError, match="broken"):
        fit(rl.RandomPolicy(), Broken, rl.callbacks.MemoryTrackingCallbacks)
    assert not tracemalloc.is_tracing()


def test_re3_by_hand():
    callback = rl.callbacks.RE3UpdateCallbacks(
        k_nn=1, beta=2.0, rho=0.5, beta_schedule="linear_decay"
    )
    distances = np.array([1, 1, 9, 90])
    for beta in (2.0, 1.0):
        batch = rl.SampleBatch(obs_embeds=[[0.0], [1.0], [10.0], [100.0]], rewards=np.ones(4))
        callback.on_learn_on_batch(policy=rl.RandomPolicy(**SPACES), train_batch=batch, result={})
        np.testing.assert_allclose(
            batch["rewards"], 1 + beta * np.log(1 + distances / distances.std()), rtol=1e-6
        )
        callback.on_train_result()
    with pytest.raises(ValueError, match="beta_schedule"):
        rl.callbacks.RE3UpdateCallbacks(beta_schedule="cosine")


@given(st.integers(1, 200), st.integers(1, 8))
def test_nearest_distances_agree_with_all_pairs(count, k):
    points = 1e4 + np.random.default_rng(count).integers(4, size=(count, 3))
    pairs = np.sort(np.linalg.norm(points[:, None] - points, axis=2), axis=1)
    np.testing.assert_allclose(nearest_distances(points, k), pairs[:, min(k, count - 1)], atol=1e-9)


def test_nearest_distances_never_hold_all_pairs():
    tracemalloc.start()
    nearest_distances(np.random.default_rng(0).random((8000, 16)), 50)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150e6


def test_listing_re3_is_all_the_set_up():
    seen = TrainBatches()
    logs = fit(
        small_ppo(),
        "MountainCar-v0",
        rl.callbacks.RE3UpdateCallbacks(embeds_dim=6),
        seen.callback,
        env_config={"max_episode_steps": 7},
    ).history
    assert seen[0]["obs_embeds"].shape == (10, 6)
    assert (seen[0]["rewards"] > -1).all()
    assert logs["episode_return_mean"] == [-7]


def test_validation_episodes_are_filmed(tmp_path):
    config = {"render_mode": "rgb_array", "max_episode_steps": 6}
    fit(
        small_ppo(),
        "CartPole-v1",
        rl.callbacks.VideoRecorder(tmp_path),
        env_config=config,
        epochs=2,
        validation_episodes=2,
    )
    assert sorted(p.name for p in tmp_path.iterdir()) == [
        "step-20-episode-0.mp4",
        "step-40-episode-0.mp4",
    ]
    with VideoFileClip(tmp_path / "step-20-episode-0.mp4") as clip:
        assert clip.get_frame(0).std() > 1
    with pytest.raises(ValueError, match="render_mode"):
        small_ppo().evaluate("CartPole-v1", callbacks=rl.callbacks.VideoRecorder(tmp_path))


def test_plot_history_overlays_runs(tmp_path):
    runs = {
        name: fit(small_ppo(), Counter, adds("$x_mean", [1, 2]), epochs=2, validation_episodes=1)
        for name in ("_a", "b$")
    }
    figure = rl.plot_history(runs, path=tmp_path / "curves.png")
    titles = [axis.get_title().strip() for axis in figure.axes]
    assert titles[0] == "episode_return_mean" and "vf_loss" in titles and r"\$x_mean" in titles
    assert [line.get_xydata().tolist() for line in figure.axes[0].lines] == [[[20, 5], [40, 5]]] * 4
    assert (tmp_path / "curves.png").stat().st_size > 1000
    with pytest.raises(ValueError, match="vf_loss"):
        rl.plot_history(runs["_a"], keys=["vf_los"])
