"""Time and memory of each interface, on one input and on another ten times its size.

python -m benchmarks.scaling [NAME ...]
"""

import argparse
import contextlib
import json
import tempfile
import timeit
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

import kerasrl_cb as rl
from benchmarks.harness import Results, write_table
from benchmarks.hindsight import BitFlip

SPACES = {
    "observation_space": gym.spaces.Box(-1, 1, (17,)),
    "action_space": gym.spaces.Discrete(5),
}
# A case sets up for a size, and yields the call to time.
Case = Callable[[int], Iterator[Callable[[], Any]]]
CASES: dict[str, tuple[str, int, Case]] = {}


def case(what: str, size: int) -> Callable[[Case], Case]:
    def register(function: Case) -> Case:
        CASES[function.__name__] = what, size, function
        return function

    return register


class Crowd:
    """Agents that do nothing, so that only the library is timed."""

    observation_space, action_space = SPACES.values()

    def __init__(self, count: int) -> None:
        self.observations = dict.fromkeys(range(count), np.zeros(17, np.float32))

    def reset(self, *, seed: int | None = None) -> tuple[dict, dict]:
        self.steps = 0
        return self.observations, {}

    def step(self, actions: dict) -> tuple[dict, ...]:
        self.steps += 1
        rewards = dict.fromkeys(actions, 1.0)
        return self.observations, rewards, {"__all__": False}, {"__all__": self.steps == 25}, {}


def transitions(count: int) -> rl.SampleBatch:
    generator = np.random.default_rng(0)
    observations = generator.random((count, 17), np.float32)
    return rl.SampleBatch(
        obs=observations,
        new_obs=observations,
        actions=generator.integers(5, size=count, dtype=np.int32),
        rewards=observations[:, 0],
        terminateds=np.arange(count) % 100 == 99,
    )


def rounds(policy: rl.Policy, env: Any, num_envs: int) -> Iterator[Callable[[], Any]]:
    with rl.Algorithm(policy, env, num_envs=num_envs, steps_per_epoch=1) as algorithm:
        yield algorithm.train


@case("A PPO round on Acrobot, by envs", 10)
def envs(size: int) -> Iterator[Callable[[], Any]]:
    yield from rounds(rl.PPO(rollout_fragment_length=50), "Acrobot-v1", size)


@case("A PPO round on CartPole, by fragment length", 300)
def fragment(size: int) -> Iterator[Callable[[], Any]]:
    yield from rounds(rl.PPO(rollout_fragment_length=size), "CartPole-v1", 4)


@case("A PPO round of 50 steps, by agents", 30)
def agents(size: int) -> Iterator[Callable[[], Any]]:
    policy = rl.PPO(rollout_fragment_length=50, minibatch_size=500, num_sgd_iter=2)
    yield from rounds(policy, lambda: Crowd(size), 1)


@case("`evaluate` on Acrobot, by episodes", 2)
def evaluate(size: int) -> Iterator[Callable[[], Any]]:
    policy = rl.PPO(seed=0)
    yield lambda: policy.evaluate("Acrobot-v1", num_episodes=size)


@case("`predict`, by rows", 10_000)
def predict(size: int) -> Iterator[Callable[[], Any]]:
    policy, observations = rl.PPO(**SPACES), transitions(size)["obs"]
    yield lambda: policy.predict(observations)


@case("DQN's `predict` with every output, by rows", 10_000)
def outputs(size: int) -> Iterator[Callable[[], Any]]:
    policy, observations = rl.DQN(**SPACES), transitions(size)["obs"]
    names = ["actions", "probabilities", "action_logp", "q_values", "value"]
    yield lambda: policy.predict(observations, outputs=names)


@case("`compute_log_likelihoods`, by rows", 10_000)
def likelihoods(size: int) -> Iterator[Callable[[], Any]]:
    policy, batch = rl.PPO(**SPACES), transitions(size)
    yield lambda: policy.compute_log_likelihoods(batch["actions"], batch["obs"])


@case("A seeded, exploring `evaluate` on CartPole, by episodes", 30)
def seeded(size: int) -> Iterator[Callable[[], Any]]:
    policy = rl.PPO(seed=0)
    yield lambda: policy.evaluate("CartPole-v1", num_episodes=size, seed=0, explore=True)


@case("`compute_actions`, by rows", 10)
def compute_actions(size: int) -> Iterator[Callable[[], Any]]:
    policy, observations = rl.PPO(**SPACES), transitions(size)["obs"]
    yield lambda: policy.compute_actions(observations)


@case("DQN's `learn_on_batch`, by rows", 1_000)
def learn_on_batch(size: int) -> Iterator[Callable[[], Any]]:
    policy, batch = rl.DQN(**SPACES), transitions(size)
    yield lambda: policy.learn_on_batch(batch)


@case("20 steps in `SampleCollector`, by agents", 30)
def collector(size: int) -> Iterator[Callable[[], Any]]:
    policies = {"shared": rl.PPO(**SPACES)}
    values = {"actions": 0, "rewards": 1.0, "new_obs": np.zeros(17, np.float32), "vf_preds": 0.0}

    def collect() -> None:
        collector = rl.SampleCollector(policies)
        for agent in range(size):
            collector.add_init_obs(0, agent, 0, "shared", values["new_obs"])
        for _ in range(20):
            collector.get_inference_input_dict("shared")
            for agent in range(size):
                collector.add_action_reward_next_obs(0, agent, 0, "shared", False, values)
        collector.get_multi_agent_batch_and_reset()

    yield collect


@case("A pass over `as_dataset(256, shuffle=True)`, by rows", 10_000)
def as_dataset(size: int) -> Iterator[Callable[[], Any]]:
    batch = transitions(size)
    yield lambda: sum(1 for _ in batch.as_dataset(256, shuffle=True))


@case("Filling a prioritised 3-step replay, by rows", 100_000)
def fill_replay(size: int) -> Iterator[Callable[[], Any]]:
    batch = transitions(1000)

    def fill() -> None:
        replay = rl.ReplayBuffer(size, n_step=3, prioritized=True)
        while len(replay) < size:
            replay.add(batch)

    yield fill


@case("Drawing 256 rows from it with new priorities, by its rows", 100_000)
def sample_replay(size: int) -> Iterator[Callable[[], Any]]:
    replay, errors = rl.ReplayBuffer(size, n_step=3, prioritized=True), np.linspace(0, 1, 256)
    replay.add(transitions(size))
    yield lambda: replay.update_priorities(replay.sample(256)["batch_indexes"], errors)


@case("RE3's bonus, which compares all pairs, by rows", 1_000)
def re3(size: int) -> Iterator[Callable[[], Any]]:
    callback, policy, batch = rl.callbacks.RE3UpdateCallbacks(), rl.PPO(**SPACES), transitions(size)
    yield lambda: callback.on_learn_on_batch(policy=policy, train_batch=batch, result={})


@case("A PPO round on a compiled Acrobot, by envs", 100)
def compiled(size: int) -> Iterator[Callable[[], Any]]:
    policy = rl.PPO(rollout_fragment_length=40, minibatch_size=1000, num_sgd_iter=2)
    yield from rounds(policy, rl.tensor_envs.Acrobot(), size)


@case("An APPO round on Pendulum, by envs", 4)
def appo(size: int) -> Iterator[Callable[[], Any]]:
    yield from rounds(rl.APPO(rollout_fragment_length=50), "Pendulum-v1", size)


@case("A DQN round of 60 steps with `hindsight`, by envs", 2)
def hindsight(size: int) -> Iterator[Callable[[], Any]]:
    policy = rl.DQN(hindsight=True, rollout_fragment_length=60, learning_starts=0)
    yield from rounds(policy, BitFlip, size)


@case("A DQN round of 20 steps with `use_lstm`, by envs", 2)
def memory(size: int) -> Iterator[Callable[[], Any]]:
    policy = rl.DQN(use_lstm=True, rollout_fragment_length=20, learning_starts=0)
    yield from rounds(policy, "Acrobot-v1", size)


@case("`predict` on 1,000 sets, by entities in each", 10)
def entities(size: int) -> Iterator[Callable[[], Any]]:
    space = gym.spaces.Sequence(SPACES["observation_space"], stack=True)
    policy = rl.PPO(**SPACES | {"observation_space": space}, max_entities=size)
    sets = list(transitions(1000 * size)["obs"].reshape(1000, size, -1))
    yield lambda: policy.predict(sets)


@case("An epoch of IQL on arrays, by rows", 5_000)
def offline(size: int) -> Iterator[Callable[[], Any]]:
    policy, batch = rl.IQL(**SPACES), transitions(size)
    yield lambda: policy.fit(batch, verbose=0)


@case("`evaluate` on arrays, by rows", 10_000)
def evaluate_data(size: int) -> Iterator[Callable[[], Any]]:
    policy, batch = rl.BC(**SPACES), transitions(size)
    yield lambda: policy.evaluate(batch)


@case("`split_by_episode`, by rows", 100_000)
def split(size: int) -> Iterator[Callable[[], Any]]:
    batch = transitions(size)
    yield lambda: rl.split_by_episode(batch, 0.2)


@case("`configure` of DQN's `n_step`, by rows of replay", 10_000)
def configure(size: int) -> Iterator[Callable[[], Any]]:
    policy, batch = rl.DQN(replay_capacity=size, **SPACES), transitions(size)
    batch["eps_id"], batch["t"] = np.divmod(np.arange(size), 100)
    policy.replay_buffer.add(batch)
    yield lambda: policy.configure(n_step=policy.config["n_step"] % 4 + 1)


@contextlib.contextmanager
def policy_of_size(weights: int) -> Iterator[tuple[rl.Policy, Path]]:
    with tempfile.TemporaryDirectory() as folder:
        yield rl.PPO(hidden_units=[round((weights / 2) ** 0.5)] * 2, **SPACES), Path(folder)


@case("`save`, by weights", 200_000)
def save(size: int) -> Iterator[Callable[[], Any]]:
    with policy_of_size(size) as (policy, folder):
        yield lambda: policy.save(folder / "policy.keras")


@case("`load_model`, by weights", 200_000)
def load(size: int) -> Iterator[Callable[[], Any]]:
    with policy_of_size(size) as (policy, folder):
        policy.save(folder / "policy.keras")
        yield lambda: keras.models.load_model(folder / "policy.keras")


@case("`export`, by weights", 200_000)
def export(size: int) -> Iterator[Callable[[], Any]]:
    with policy_of_size(size) as (policy, folder):
        yield lambda: policy.export(folder / "serving")


@case("`export` to LiteRT, by weights", 200_000)
def export_litert(size: int) -> Iterator[Callable[[], Any]]:
    with policy_of_size(size) as (policy, folder):
        yield lambda: policy.export(folder / "policy.tflite", "litert")


@case("The exported model, by rows", 1_000)
def serve(size: int) -> Iterator[Callable[[], Any]]:
    with tempfile.TemporaryDirectory() as folder:
        rl.PPO(**SPACES).export(folder)
        model, observations = tf.saved_model.load(folder), tf.constant(transitions(size)["obs"])
        yield lambda: model.serve(observations).numpy()


@case("A checkpoint of DQN, by rows of replay", 100_000)
def checkpoint(size: int) -> Iterator[Callable[[], Any]]:
    policy = rl.DQN(replay_capacity=size, **SPACES)
    policy.replay_buffer.add(transitions(size))
    with tempfile.TemporaryDirectory() as folder, rl.Algorithm(policy, None) as algorithm:
        yield lambda: algorithm.save(folder)


def measure(setup: Case, size: int) -> dict[str, float]:
    """The best time after a first call, and the most that Python and NumPy allocate in a call."""
    with contextlib.contextmanager(setup)(size) as call:
        call()
        once = timeit.timeit(call, number=1)
        seconds = min(timeit.repeat(call, number=1, repeat=min(max(int(0.5 / once), 2), 200)))
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return {"seconds": seconds, "bytes": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(CASES)}")
    results, rows = Results("scaling"), []
    for name in parser.parse_args().names or CASES:
        _, size, setup = CASES[name]
        results[name] = [measure(setup, size), measure(setup, 10 * size)]
        print(name, json.dumps(results[name]), flush=True)
    for name, (what, size, _) in CASES.items():
        if name in results:
            small, large = results[name]
            times = [f"{run['seconds'] * 1e3:,.1f}" for run in (small, large)]
            growth = [f"{large[key] / small[key]:.1f}×" for key in ("seconds", "bytes")]
            rows.append([what, f"{size:,}", *times, *growth])
    header = ["What", "Size", "ms", "ms at ten times", "Growth in time", "In memory"]
    write_table("scaling", header, rows)


if __name__ == "__main__":
    main()
