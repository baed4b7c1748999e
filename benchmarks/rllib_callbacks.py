"""Runs the callbacks of RLlib's examples here, and checks that each does what it is for.

python -m benchmarks.rllib_callbacks
"""

import contextlib
import functools
import io
import os
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

import kerasrl_cb as rl
from benchmarks.harness import write_table
from benchmarks.rllib_examples import load

OLD, MIDDLE, NEW = "2.9.3", "2.49.2", "2.61.0"
# A check is given a function that loads names from the example's file.
Loader = Callable[..., Any]
CHECKS: list[tuple[str, str, Callable[[Loader], None]]] = []


def example(version: str, path: str, **options: object) -> Callable[..., Any]:
    def register(check: Callable[..., None]) -> Callable[..., None]:
        CHECKS.append((version, path, functools.partial(check, **options)))
        return check

    return register


def ppo(cls: type = rl.PPO, **settings: Any) -> rl.Policy:
    policy = cls(**{"rollout_fragment_length": 64, "num_sgd_iter": 2, "seed": 0} | settings)
    policy.compile(jit_compile=False)
    return policy


def train(model: Any, env: Any, *callbacks: Any, epochs: int = 2, **options: Any) -> list[dict]:
    options = {"num_envs": 1, "steps_per_epoch": 128} | options
    with rl.Algorithm(model, env, callbacks=list(callbacks), **options) as algorithm:
        return [algorithm.train() for _ in range(epochs)]


class Duel:
    """Two agents move at once, and the higher number wins. A coin settles a tie."""

    observation_space, action_space = gym.spaces.Box(0, 1, (3,)), gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None) -> tuple[dict, dict]:
        if seed is not None:
            self.coin = np.random.default_rng(seed)
        return {agent: np.zeros(3, np.float32) for agent in (0, 1)}, {}

    def step(self, actions: dict) -> tuple[dict, ...]:
        lead = np.sign(actions[0] - actions[1]) or self.coin.choice([-1, 1])
        return self.reset()[0], {0: lead, 1: -lead}, {"__all__": True}, {"__all__": False}, {}


def league(*others: str) -> rl.MultiAgentPolicy:
    def seats(agent_id: int, episode: rl.Episode) -> str:
        return "main" if episode.episode_id % 2 == agent_id else others[0]

    policies = {key: ppo() for key in ("main", *others)}
    return rl.MultiAgentPolicy(policies, policy_mapping_fn=seats, policies_to_train=["main"])


@example(OLD, "self_play_with_open_spiel", name="SelfPlayCallback", arguments=())
@example(NEW, "multi_agent/utils/self_play_callback", name="SelfPlayCallback")
@example(
    NEW, "multi_agent/utils/self_play_callback_old_api_stack", name="SelfPlayCallbackOldAPIStack"
)
def self_play(get: Loader, name: str, arguments: tuple = (0.1,)) -> None:
    model = league("random")
    results = train(model, Duel, get(name, win_rate_threshold=0.1)(*arguments))
    assert results[-1]["league_size"] == 4 and "main_v1" in results[-1]["policy_reward_mean"]
    main, snapshot = (model.get_policy(key).get_weights() for key in ("main", "main_v2"))
    assert all(map(np.array_equal, main, snapshot, strict=True))


@example(
    OLD, "self_play_league_based_with_open_spiel", name="LeagueBasedSelfPlayCallback", arguments=()
)
@example(
    NEW, "multi_agent/utils/self_play_league_based_callback", name="SelfPlayLeagueBasedCallback"
)
@example(
    NEW,
    "multi_agent/utils/self_play_league_based_callback_old_api_stack",
    name="SelfPlayLeagueBasedCallbackOldAPIStack",
)
def leagues(get: Loader, name: str, arguments: tuple = (0.1,)) -> None:
    """The older two name a snapshot "main" when it wins twice, which RLlib refuses too."""
    np.random.seed(0)
    exploiters = [f"{kind}_exploiter_{n}" for kind in ("main", "league") for n in (0, 1)]
    model = league(*exploiters, "main_0")
    results = train(model, Duel, get(name, win_rate_threshold=0.1)(*arguments))
    assert "league_exploiter_1" in results[-1]["learners"] and len(model.policies) > 6


@example(OLD, "centralized_critic_2")
def opponents_actions(get: Loader) -> None:
    seen = []
    keep = {"on_learn_on_batch": lambda train_batch: seen.append(train_batch["obs"])}
    train(ppo(), Duel, get("FillInActions"), keep)
    assert (seen[-1][:, -2:].sum(axis=1) == 1).all()


@example(OLD, "compute_adapted_gae_on_postprocess_trajectory")
@example(NEW, "_old_api_stack/compute_adapted_gae_on_postprocess_trajectory")
def adapted_gae(get: Loader) -> None:
    class Adapted(rl.PPO):
        settings = {"use_adapted_gae": True}

    class TwoTicks(gym.Wrapper):
        def step(self, action: Any) -> tuple:
            return *self.env.step(action)[:4], {"d_ts": 2}

    batches = []
    keep = {"on_learn_on_batch": lambda train_batch: batches.append(train_batch)}
    train(ppo(Adapted), lambda: TwoTicks(gym.make("CartPole-v1")), get("MyCallbacks"), keep)
    expected = rl.PPO(gamma=0.99**2, lambda_=0.95**2).compute_advantages(batches[-1].copy())
    np.testing.assert_allclose(batches[-1]["advantages"], expected["advantages"], atol=1e-3)


@example(OLD, "parallel_evaluation_and_training")
@example(MIDDLE, "evaluation/evaluation_parallel_to_training")
def counted_evaluation(get: Loader) -> None:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        train(ppo(), "CartPole-v1", get("AssertEvalCallback"), validation_episodes=3)
    assert printed.getvalue().count("episodes: 3") == 2


@example(MIDDLE, "checkpoints/continue_training_from_checkpoint")
def planned_crash(get: Loader) -> None:
    policy = ppo()
    with contextlib.suppress(RuntimeError):
        train(policy, "CartPole-v1", get("CrashAfterNIters", stop_reward_crash=5), epochs=5)
    assert policy.timestep == 256


@example(MIDDLE, "curiosity/intrinsic_curiosity_model_based_curiosity")
def distance_travelled(get: Loader) -> None:
    def lake() -> gym.Env:
        return gym.wrappers.FlattenObservation(gym.make("FrozenLake-v1"))

    runners = train(ppo(), lake, get("MeasureMaxDistanceToStart"))[-1]["env_runners"]
    assert 1 <= runners["max_dist_travelled_lifetime"] <= 18**0.5


@example(NEW, "envs/env_rendering_and_recording")
def videos(get: Loader) -> None:
    options = {"env_config": {"render_mode": "rgb_array"}}
    runners = train(ppo(), "CartPole-v1", get("EnvRenderCallback"), **options)[-1]["env_runners"]
    assert runners["episode_videos_best"][0].shape[2:] == (3, 64, 96)


@example(MIDDLE, "metrics/custom_metrics_in_env_runners")
def heatmaps(get: Loader) -> None:
    config = {"render_mode": "rgb_array", "obs_type": "ram", "max_episode_steps": 128}
    callback = get("MsPacmanHeatmapCallback")
    runners = train(ppo(), "ale_py:ALE/MsPacman-v5", callback, env_config=config)[-1]["env_runners"]
    assert runners["pacman_max_dist_travelled"][95] > 0 < runners["pacman_lifes"]
    assert runners["pacman_heatmap"][0].shape == (80, 100, 3)


@example(OLD, "custom_metrics_and_callbacks")
def pole_angles(get: Loader) -> None:
    env = get("CustomCartPole")
    assert train(ppo(rollout_fragment_length=2000), env, get("MyCallbacks"))[-1]["callback_ok"]


@example(OLD, "remote_base_env_with_custom_api")
def envs_as_actors(get: Loader) -> None:
    class Tasks(gym.Wrapper):
        def set_task(self, task: int) -> None:
            tasks.append(task)

    tasks: list[int] = []
    train(ppo(), lambda: Tasks(gym.make("CartPole-v1")), get("TaskSettingCallback"))
    assert tasks


@example(MIDDLE, "curriculum/curriculum_learning")
def lakes(get: Loader) -> None:
    callback = get("EnvTaskCallback", no_curriculum=False, upgrade_task_threshold=-1)
    assert train(ppo(), "FrozenLake-v1", callback)[-1]["config"]["env_config"]["desc"]


@example(MIDDLE, "curriculum/pong_curriculum_learning")
def frame_skips(get: Loader) -> None:
    callback = get("PongEnvTaskCallback")({1: -22, 2: 22}, get("_remote_fn"))
    config = {"obs_type": "ram", "max_episode_steps": 64}
    results = train(ppo(), "ale_py:ALE/Pong-v5", callback, env_config=config)
    assert results[-1]["current_env_task"] == 2


@example(NEW, "learners/ppo_with_torch_lr_schedulers")
def torch_schedulers(get: Loader) -> None:
    assert train(ppo(), "CartPole-v1", get("LRChecker"))


def main() -> None:
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    rows = []
    for version, path, check in CHECKS:
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                check(functools.partial(load, version, path))
            outcome = "works"
        except Exception as error:
            outcome = f"{type(error).__name__}: {error}"
        rows.append([version, f"`{path}`", outcome])
    write_table("rllib-callbacks", ["Ray", "Example", "Outcome"], rows)
    print(f"{sum(row[2] == 'works' for row in rows)} of {len(rows)} work.")


if __name__ == "__main__":
    main()
