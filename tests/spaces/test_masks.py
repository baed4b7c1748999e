"""Masks mean what they mean in Gymnasium's `sample(mask)`, in the order of its `flatten`."""

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import kerasrl_cb as rl
from tests.envs_with_known_answers import SCALAR, AnySpaces, Masked
from tests.support import (
    FORMATS,
    TrainBatches,
    exported,
    fit,
    reloaded,
    sample,
    small_dqn,
    small_ppo,
)

THREE = spaces.Discrete(3)
VERB_OBJECT = spaces.Dict([("verb", THREE), ("object", THREE)])


def flags(*values):
    return np.array(values, np.int8)


CASES = {
    "discrete": (spaces.Discrete(3, start=5), flags(1, 0, 1)),
    "multi-discrete": (spaces.MultiDiscrete([2, 3]), (flags(0, 1), flags(1, 0, 1))),
    "grid": (
        spaces.MultiDiscrete([[2, 2], [3, 2]]),
        ((flags(0, 1),) * 2, (flags(1, 1, 0), flags(1, 0))),
    ),
    "binary": (spaces.MultiBinary(3), flags(0, 1, 2)),
    "with a box": (spaces.Tuple([THREE, spaces.Box(0, 0, (1,), int)]), (flags(0, 1, 1), None)),
    "dict": (VERB_OBJECT, {"verb": flags(1, 1, 0), "object": flags(0, 0, 1)}),
    "nested": (
        spaces.Dict([("z", spaces.MultiBinary(2)), ("a", spaces.Tuple([THREE, THREE]))]),
        {"z": flags(1, 2), "a": (flags(0, 1, 0), flags(1, 0, 1))},
    ),
}


class InInfo(AnySpaces):
    def __init__(self, action_space, mask):
        super().__init__(action_space=action_space)
        self.mask = mask

    def reset(self, **options):
        return super().reset(**options)[0], {"action_mask": self.mask}

    def step(self, action):
        return *super().step(action)[:4], {"action_mask": self.mask}


def distinct(space, actions):
    return {tuple(spaces.flatten(space, action)) for action in actions}


@pytest.mark.parametrize("make", [small_ppo, lambda **options: rl.RandomPolicy(seed=0, **options)])
@pytest.mark.parametrize("case", CASES)
def test_the_actions_are_those_that_gymnasium_samples(case, make):
    space, mask = CASES[case]
    space.seed(0)
    fit(make(rollout_fragment_length=100), env := InInfo(space, mask), steps_per_epoch=200)
    assert distinct(space, env.actions) == distinct(space, [space.sample(mask) for _ in range(200)])


@pytest.mark.parametrize("case", ["discrete", "multi-discrete", "binary", "dict", "nested"])
def test_a_flattened_action_is_the_mask_that_allows_only_it(case, tmp_path):
    space = CASES[case][0]
    space.seed(0)
    mask = spaces.flatten(space, space.sample())
    policy, env = small_ppo(), InInfo(space, mask)
    fit(policy, env)
    action = reloaded(policy, tmp_path).compute_single_action([0.0], action_mask=mask)[0]
    assert distinct(space, [action, *env.actions]) == {tuple(mask)}


@pytest.mark.parametrize("format", FORMATS)
def test_exports_obey_the_order_and_a_nan_changes_nothing(format, tmp_path):
    space = spaces.Dict(
        [("z", spaces.MultiDiscrete([2, 3])), ("b", spaces.MultiBinary(2)), ("a", THREE)]
    )
    mask = flags(0, 1, 0, 0, 1, 1, 0, 0, 1, 0)
    fit(policy := small_ppo(), InInfo(space, mask))
    served = exported(policy, tmp_path, format)(
        observations=np.float32([[1], [np.nan]]), action_mask=np.float32([mask, mask])
    )
    assert {name: values.tolist() for name, values in served.items()} == {
        "actions_z": [[1, 2]] * 2,
        "actions_b": [[1, 0]] * 2,
        "actions_a": [1, 1],
    }


def test_a_mask_in_the_observation_follows_the_same_order():
    observed = spaces.Dict(x=SCALAR, action_mask=spaces.MultiBinary(6))
    policy = rl.PPO(observation_space=observed, action_space=VERB_OBJECT)
    actions = policy.predict({"x": [[0.0]], "action_mask": [[1, 0, 0, 0, 0, 1]]})
    assert actions == {"verb": 0, "object": 2}
    with pytest.raises(ValueError, match="another order"):
        fit(policy, AnySpaces(observed, spaces.Dict([("object", THREE), ("verb", THREE)])))


def test_a_mask_of_the_wrong_size_names_its_part():
    with pytest.raises(ValueError, match=r"2 flags, but action\['verb'\] has 3"):
        fit(small_ppo(), InInfo(VERB_OBJECT, {"verb": flags(1, 1), "object": flags(1, 1, 1, 1)}))


def test_calling_the_policy_asks_for_the_mask():
    fit(policy := small_dqn(), Masked(in_info=True))
    with pytest.raises(ValueError, match="action_mask="):
        policy(np.float32([[0]]))
    assert policy(np.float32([[np.nan]]), action_mask=np.float32([[0, 0, 1, 0]])) == 2


class WithMethod(Masked):
    def __init__(self):
        super().__init__(in_info=True)

    def observe(self):
        return super().observe()[0], {}

    def action_masks(self):
        return self.mask.astype(bool)


def wrapped():
    return gym.wrappers.TimeLimit(WithMethod(), 100)


def listed(mode):
    envs = gym.vector.SyncVectorEnv([lambda: Masked(in_info=True)] * 2, autoreset_mode=mode)
    return gym.wrappers.vector.DictInfoToList(envs)


@pytest.mark.parametrize(
    "make",
    [
        wrapped,
        lambda: gym.vector.SyncVectorEnv([wrapped] * 2),
        lambda: listed("NextStep"),
        lambda: listed("SameStep"),
    ],
)
def test_masks_from_a_method_or_from_listed_infos(make):
    batch = sample(small_ppo(), make(), rounds=3)
    assert (batch["action_mask"].sum(axis=1) == 2).all()
    assert batch["action_mask"][np.arange(batch.count), batch["actions"]].all()


def test_a_mask_method_in_a_team():
    team = rl.MultiAgentPolicy({"agent0": small_ppo()})
    assert (sample(team, wrapped)["agent0"]["action_mask"].sum(axis=1) == 2).all()


def test_a_minari_datasets_masks_are_obeyed(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    masks = np.int8([[0, 1, 1, 0], [1, 0, 0, 1], [0, 0, 0, 0]])
    episode = EpisodeBuffer(
        observations=np.zeros((3, 1), np.float32),
        actions=np.array([1, 0]),
        rewards=[0.0, 0.0],
        terminations=[False, False],
        truncations=[False, True],
        infos={"action_mask": masks},
    )
    dataset = minari.create_dataset_from_buffers(
        "masked-v0", [episode], observation_space=SCALAR, action_space=Masked.action_space
    )
    policy, batches = small_dqn(), TrainBatches()
    policy.fit(dataset, callbacks=batches.callback, verbose=0)
    (batch,) = batches
    assert (batch["action_mask"].argmax(axis=1) == batch["actions"]).all()
    assert (batch["new_action_mask"].any(axis=1) != batch["truncateds"]).all()
    with pytest.raises(ValueError, match="action_mask="):
        policy.predict([[0.0]])
