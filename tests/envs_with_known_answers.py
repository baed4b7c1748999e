"""Tiny envs whose right results can be worked out by hand."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils import EzPickle

SCALAR = spaces.Box(-1e4, 1e4, (1,), np.float32)
TWO = spaces.Discrete(2)


class Counter(gym.Env):
    """Observes its step number, and pays 1 a step until it is truncated or terminates."""

    observation_space, action_space = SCALAR, TWO

    def __init__(self, length=5, terminates=False, in_place=False):
        self.length, self.terminates, self.in_place = length, terminates, in_place
        self.array, self.info = np.zeros(1, np.float32), {"nested": {"t": np.zeros(1)}}
        self.closed, self.t, self.total_steps = False, 0, 0

    def observe(self):
        if not self.in_place:
            return np.array([self.t], np.float32), {"t": self.t}
        self.array[0] = self.info["nested"]["t"][0] = self.info["t"] = self.t
        return self.array, self.info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe()

    def step(self, action):
        self.t += 1
        self.total_steps += 1
        observation, info = self.observe()
        over = self.t >= self.length
        return observation, 1.0, over and self.terminates, over and not self.terminates, info

    def close(self):
        self.closed = True


class Lottery(Counter):
    """A counter whose length is drawn at each reset. Over 4 steps is a success."""

    @staticmethod
    def length_for(seed):
        return int(np.random.default_rng(seed).integers(1, 9))

    def reset(self, *, seed=None, options=None):
        first = super().reset(seed=seed)
        self.length = self.np_random.integers(1, 9)
        return first

    def observe(self):
        return super().observe()[0], {"is_success": self.t > 4}


class Constant(Counter):
    """A counter whose observation never changes."""

    def __init__(self, terminates=False, reward=1.0):
        super().__init__(5, terminates)
        self.reward = reward

    def observe(self):
        return np.ones(1, np.float32), {}

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.reward, *rest


class Match(gym.Env):
    """One step: shows -1 or 1, and pays about 1 for the action that matches it."""

    observation_space = SCALAR

    def __init__(self, continuous=False, offset=0.0):
        self.action_space = spaces.Box(-2, 2, (1,)) if continuous else TWO
        self.continuous, self.offset = continuous, offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1.0, 1.0])
        return np.array([self.sign + self.offset], np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = 1 - abs(action[0] - self.sign) if self.continuous else action == (self.sign > 0)
        return np.array([self.offset], np.float32), float(reward), True, False, {}


class AnySpaces(gym.Env):
    """Random observations. It checks every action against its space, and keeps them."""

    def __init__(self, observation_space=SCALAR, action_space=TWO, length=6):
        self.observation_space, self.action_space = observation_space, action_space
        self.length, self.actions = length, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        self.t += 1
        return (
            self.observation_space.sample(),
            self.np_random.random(),
            False,
            self.t >= self.length,
            {},
        )


class Masked(gym.Env):
    """Allows two of four actions, and raises on any other. The last mask is empty."""

    action_space = spaces.Discrete(4)

    def __init__(self, in_info=False):
        self.in_info = in_info
        mask = spaces.Box(0, 1, (4,), np.int8)
        self.observation_space = SCALAR if in_info else spaces.Dict(x=SCALAR, action_mask=mask)

    def observe(self):
        self.mask = self.np_random.permutation(np.array([1, 1, 0, 0], np.int8)) * np.int8(
            self.t < 4
        )
        x = np.array([self.t], np.float32)
        return (
            (x, {"action_mask": self.mask})
            if self.in_info
            else ({"x": x, "action_mask": self.mask}, {})
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe()

    def step(self, action):
        assert self.t >= 4 or self.mask[action], "an illegal action"
        self.t += 1
        observation, info = self.observe()
        return observation, float(action), False, self.t >= 4, info


class Recall(gym.Env):
    """Shows a sign once, and three steps later pays for naming it. Chance earns 0.5."""

    observation_space, action_space = SCALAR, TWO

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.sign = 0, self.np_random.choice([-1.0, 1.0])
        return np.array([self.sign], np.float32), {}

    def step(self, action):
        self.t += 1
        over = self.t == 4
        return np.zeros(1, np.float32), float(over and action == (self.sign > 0)), over, False, {}


class Lifetimes:
    """An RLlib-style env. `agents` maps a name to (first step, last step, steps per action).

    An agent observes the env's step number, and earns 1 for each step that it is alive.
    """

    observation_space, action_space = SCALAR, TWO

    def __init__(self, agents=None, fresh_ids=False, four_values=False):
        self.plan = agents or {"a": (0, 4, 1), "b": (0, 4, 1)}
        self.fresh_ids, self.four_values, self.episode = fresh_ids, four_values, 0

    def reset(self, *, seed=None, options=None):
        self.t, self.episode = 0, self.episode + 1
        self.lives = {
            f"{a}{self.episode}" if self.fresh_ids else a: life for a, life in self.plan.items()
        }
        return self.observe(), {}

    def observe(self):
        return {
            agent: np.array([self.t], np.float32)
            for agent, (first, last, period) in self.lives.items()
            if self.t == last or (first <= self.t < last and (self.t - first) % period == 0)
        }

    def step(self, actions):
        assert set(actions) == {a for a in self.observe() if self.lives[a][1] != self.t}
        self.t += 1
        rewards = {a: 1.0 for a, (first, last, _) in self.lives.items() if first < self.t <= last}
        dones = {a: True for a, (_, last, _) in self.lives.items() if self.t == last}
        dones["__all__"] = self.t >= max(last for _, last, _ in self.lives.values())
        rest = ({},) if self.four_values else ({"__all__": False}, {})
        return self.observe(), rewards, dones, *rest


class Weighing(Counter, EzPickle):
    """Pays its gravity at each step. Like MuJoCo's envs, it is pickled as its arguments alone."""

    def __init__(self):
        Counter.__init__(self)
        EzPickle.__init__(self)
        self.gravity = -9.81

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.gravity, *rest


class Walk(Counter):
    """A goal env that walks 7 steps from a random hundred, and never reaches its own goal of -1.

    A step costs 1. Reaching a goal ends the episode, and also pays the step's number, from `info`.
    """

    observation_space = spaces.Dict(achieved_goal=SCALAR, desired_goal=SCALAR)

    def __init__(self):
        super().__init__(7)

    def observe(self):
        if self.t == 0:
            self.start = 100 * self.np_random.integers(99)
        observation = {
            "achieved_goal": np.float32([self.start + self.t]),
            "desired_goal": np.float32([-1]),
        }
        return observation, {"prize": np.array([self.t])}

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, -1.0, *rest

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal)[:, 0]

    def compute_reward(self, achieved_goal, desired_goal, info):
        prizes = np.array([own["prize"][0] for own in info])
        return self.compute_terminated(achieved_goal, desired_goal, info) * prizes - 1.0

    @staticmethod
    def check_relabelled(rows, n_step):
        """For `gamma=0.5`."""
        here, goal = (rows["obs"][key][:, 0] for key in ("achieved_goal", "desired_goal"))
        np.testing.assert_array_equal(rows["new_obs"]["desired_goal"][:, 0], goal)
        is_new, ahead, left = goal >= 0, goal - here, 7 - here % 100
        assert 0.55 < is_new.mean() < 0.88 and {*ahead[is_new]} == {*range(1, 8)}
        assert (ahead <= left)[is_new].all()
        steps = np.minimum(n_step, np.where(is_new, ahead, left))
        reaches = is_new & (ahead == steps)
        np.testing.assert_array_equal(rows["new_obs"]["achieved_goal"][:, 0], here + steps)
        np.testing.assert_array_equal(rows["terminateds"], reaches)
        np.testing.assert_allclose(rows["discounts"], 0.5**steps)
        prizes = reaches * (goal % 100) * 0.5 ** (steps - 1)
        np.testing.assert_allclose(rows["rewards"], prizes - 2 * (1 - 0.5**steps), atol=1e-6)


class Secret(Match):
    """One step that pays a number which only `secret` shows."""

    observation_space = spaces.Dict(x=SCALAR, secret=SCALAR)

    def reset(self, *, seed=None, options=None):
        self.observation = {"x": np.zeros(1, np.float32), "secret": super().reset(seed=seed)[0]}
        return self.observation, {}

    def step(self, action):
        return self.observation, self.sign, True, False, {}


class SharedState(Lifetimes):
    """Each episode's steps pay a number that only `state()` shows."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.pay = self.random.choice([-1.0, 1.0])
        return super().reset()

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, dict.fromkeys(rewards, self.pay), *rest

    def state(self):
        return np.array([1000 + self.pay, self.t])
