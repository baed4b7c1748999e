"""The env that is played is the one that the user gave."""

import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from kerasrl_cb.spaces.layout import Layout
from tests.envs_with_known_answers import SCALAR, TWO, AnySpaces, Counter, Lifetimes, Weighing
from tests.support import fit, reloaded, sample, small_ppo


def test_copies_that_wrap_one_env_are_refused():
    env = Counter()
    for source in (lambda: gym.wrappers.TimeLimit(env, 50), SyncVectorEnv([lambda: env] * 2)):
        with pytest.raises(ValueError, match="all wrap one env"):
            fit(small_ppo(), source, num_envs=2)


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: gym.wrappers.TimeLimit(env, 50)])
def test_validation_never_steps_the_training_env(wrap):
    env = Counter(7)
    history = fit(small_ppo(), lambda: wrap(env), validation_episodes=2, epochs=2).history
    assert env.total_steps == 40 and history["val_episode_return_mean"] == [7, 7]


def test_each_copy_has_its_own_containers_and_shares_other_objects():
    lock, seen = threading.Lock(), []
    config = {"sim": {"length": 9, "lock": lock}}

    def make(own):
        seen.append((own["sim"].pop("length", 0), own["sim"]["lock"]))
        return Counter()

    fit(small_ppo(), make, env_config=config, num_envs=3)
    assert seen == [(9, lock)] * 3 and config["sim"]["length"] == 9


def test_validation_plays_an_instance_as_it_was_changed():
    env = Weighing()
    env.gravity = -1.0
    history = fit(small_ppo(), env, validation_episodes=1).history
    assert history["val_episode_return_mean"] == [-5]


def test_a_change_inside_a_part_that_cannot_be_copied_is_refused():
    class Engine:
        def __init__(self):
            self.gravity, self.handle = -10.0, threading.Lock()

    class Physical(Weighing):
        def __init__(self):
            super().__init__()
            self.engine = Engine()

        def step(self, action):
            self.gravity = self.engine.gravity
            return super().step(action)

    env = Physical()
    assert fit(small_ppo(), env, validation_episodes=1).history["val_episode_return_mean"] == [-50]
    env.engine.gravity = -1.0
    with pytest.raises(ValueError, match="plays differently.*validation_env"):
        fit(small_ppo(), env, validation_episodes=1)


@pytest.mark.parametrize("kind", ["instance", "function", "vector"])
def test_validation_normalises_with_trainings_statistics_and_leaves_them(kind):
    made, seen, counts = [], [], []

    def make():
        if kind == "vector":
            made.append(gym.wrappers.vector.NormalizeObservation(SyncVectorEnv([Counter])))
        else:
            made.append(gym.wrappers.NormalizeObservation(Counter()))
        return made[-1]

    def note(worker, episode):
        if worker.in_evaluation:
            seen.append(episode.get_observations()[2].item())

    hook = {
        "on_episode_end": note,
        "on_evaluate_start": lambda: counts.append(made[0].obs_rms.count),
    }
    fit(small_ppo(), make if kind == "function" else make(), hook, validation_episodes=3)
    moments = made[0].obs_rms
    assert [moments.count] == counts
    assert seen == pytest.approx([((2 - moments.mean) / np.sqrt(moments.var)).item()] * 3, abs=1e-4)


def test_the_kind_of_env_follows_from_its_behaviour():
    class Mentioning(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"note": "__all__"}

    class Undeclared(Lifetimes, gym.Env):
        pass

    class ByAgent(Undeclared):
        observation_space = spaces.Dict(a=SCALAR, b=SCALAR)
        action_space = spaces.Dict(a=TWO, b=TWO)

    paired = AnySpaces(ByAgent.observation_space, ByAgent.action_space, length=4)
    for env, length, rows in (
        (Mentioning, 5, 10),
        (Undeclared, 4, 20),
        (ByAgent, 4, 20),
        (paired, 4, 10),
    ):
        assert sample(small_ppo(), env).count == rows
        assert small_ppo().evaluate(env, num_episodes=1)["episode_len_mean"] == length


def hooks_see(env):
    infos = []
    hook = {"on_episode_end": lambda episode: infos.append(episode.get_infos())}
    fit(small_ppo(), env, hook)
    return infos[1]


def test_with_a_reset_in_the_same_step_hooks_see_the_ended_episodes_info():
    vector = SyncVectorEnv([Counter], autoreset_mode="SameStep")
    first, *_, last = hooks_see(gym.wrappers.vector.RecordEpisodeStatistics(vector))
    assert first == {"t": 0} and last["t"] == 5 and last["episode"]["r"] == 5

    class LikeAle(gym.vector.VectorWrapper):
        def step(self, actions):
            *values, infos = super().step(actions)
            return *values, {k: v for k, v in infos.items() if "final_info" not in k}

    assert hooks_see(LikeAle(vector))[-1] == {"t": 4}


def test_a_vector_env_that_answers_for_some_copies_only():
    class Partial(gym.vector.VectorWrapper):
        def reset(self, **options):
            return super().reset(**options)[0][:1], {}

    with pytest.raises(ValueError, match="2 copies, but answered for 1.*batch_size"):
        fit(small_ppo(), Partial(SyncVectorEnv([Counter] * 2)))


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64])
def test_an_integer_box_without_bounds_is_not_stretched(dtype, tmp_path):
    env = AnySpaces(action_space=spaces.Box(-np.inf, np.inf, (2,), dtype))
    fit(policy := small_ppo(), env)
    fit(reloaded(policy, tmp_path), env)
    assert 1 <= np.abs(env.actions).max() <= 4


@pytest.mark.parametrize(
    ("shape", "is_first"),
    [
        ((5, 8, 6), False),
        ((6, 7, 7), False),
        ((3, 8, 8), True),
        ((8, 84, 84), True),
        ((84, 84, 3), False),
    ],
)
def test_channels_are_taken_to_be_first_only_where_that_is_safe(shape, is_first):
    assert (
        Layout(spaces.Box(0, 255, shape, np.uint8), "observation").tree.channels_first == is_first
    )


def test_the_error_for_a_text_mission_gives_the_line_that_drops_it():
    env = AnySpaces(spaces.Dict(image=SCALAR, direction=TWO, mission=spaces.Text(5)))
    with pytest.raises(ValueError, match="FilterObservation") as caught:
        fit(small_ppo(), env)
    scope = {"env": env, "gymnasium": gym}
    exec(str(caught.value).split("`")[-2], scope)
    assert set(sample(small_ppo(), scope["env"])["obs"]) == {"image", "direction"}


def test_returns_add_up_while_some_copies_only_reset():
    history = fit(small_ppo(), SyncVectorEnv([lambda: Counter(3), lambda: Counter(7)])).history
    assert (history["episode_return_min"], history["episode_return_max"]) == ([3], [7])
