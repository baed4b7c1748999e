import dataclasses
import inspect
import io
import re
import signal

import numpy as np
import pytest
import tensorflow as tf

import kerasrl_cb as rl
from kerasrl_cb.data.feed import BlockFeed
from kerasrl_cb.training.settings import RunSettings
from tests.envs_with_known_answers import Counter
from tests.support import SPACES, TrainBatches, fit, run_python, small_ppo, without_xla


def test_fit_learns_from_what_one_long_lived_dataset_yields(monkeypatch):
    datasets, carry = [], BlockFeed.carry

    def zeroing(self, block):
        datasets.append(self.dataset)
        *columns, plan, sizes = carry(self, block)
        return [*map(tf.zeros_like, columns), plan, sizes]

    monkeypatch.setattr(BlockFeed, "carry", zeroing)
    logs = fit(small_ppo(minibatch_size=5), Counter, epochs=2).history
    assert len(datasets) == 4 and len(set(map(id, datasets))) == 1
    assert isinstance(datasets[0], tf.data.Dataset)
    assert logs["policy_loss"] == [0, 0]


@pytest.mark.parametrize(
    "make",
    [small_ppo, lambda: without_xla(rl.DQN(learning_starts=8, rollout_fragment_length=10, seed=0))],
)
def test_fit_in_a_loop_goes_on_with_new_episodes_and_no_new_trace(make):
    policy, firsts, traces = make(), [], []
    note = {
        "on_episode_start": lambda episode: firsts.append(episode.last_observation_for().tobytes())
    }
    for _ in range(3):
        fit(policy, "CartPole-v1", note)
        programs = policy.learner.updates["learn"].programs
        traces.append(
            [*map(id, programs.values()), *map(id, policy.action_runner.functions.values())]
        )
    assert traces[0] == traces[2]
    assert len(set(firsts)) == len(firsts) >= 3
    assert policy.timestep == 60
    assert not policy.off_policy or len(policy.replay_buffer) == 60


def test_epochs_is_the_last_epochs_number():
    history = fit(small_ppo(), Counter, epochs=np.int64(4), initial_epoch=2, steps_per_epoch=1.1e1)
    assert (history.epoch, history.history["timesteps_total"]) == ([2, 3], [20, 40])


def test_fit_and_algorithm_have_the_same_defaults():
    shown = inspect.signature(rl.Policy.fit).parameters
    defaults = {field.name: field.default for field in dataclasses.fields(RunSettings)}
    assert {name: shown[name].default for name in defaults} == defaults


def test_algorithm_fires_keras_hooks_too_and_stops_once():
    fired = []
    names = ("on_train_begin", "on_epoch_end", "on_train_end")
    callbacks = {name: lambda *_, name=name: fired.append(name) for name in names}
    with rl.Algorithm(small_ppo(), Counter, callbacks=callbacks, steps_per_epoch=1) as algorithm:
        results = [algorithm.train() for _ in range(2)]
        assert algorithm.evaluate(3)["episode_reward_mean"] == 5
        assert algorithm.compute_single_action([0.0]) in (0, 1)
        assert algorithm.workers.foreach_env(lambda env: env.total_steps) == [[20] * 8]
    algorithm.stop()
    assert [(r["training_iteration"], r["timesteps_total"]) for r in results] == [(1, 80), (2, 160)]
    assert fired == [names[0], names[1], names[1], names[2]]
    with pytest.raises(RuntimeError, match="stopped"):
        algorithm.train()


def test_evaluation_shares_episodes_evenly_so_short_ones_do_not_win():
    logs = small_ppo().evaluate(
        lambda config: Counter([1, 9][config.vector_index]), num_episodes=4, num_envs=2
    )
    assert logs["episode_len_mean"] == 5


def test_episode_figures_are_topped_up_to_a_hundred():
    results = []
    fit(
        rl.RandomPolicy(rollout_fragment_length=70),
        lambda: Counter(1),
        {"on_train_result": lambda result: results.append(result)},
        epochs=2,
    )
    assert [len(r["hist_stats"]["episode_reward"]) for r in results] == [70, 100]


@pytest.fixture
def as_in_the_foreground():
    """A shell starts its background jobs with Ctrl-C ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("as_in_the_foreground")
def test_ctrl_c_closes_the_envs_and_leaves_a_usable_policy():
    made, policy, seen = [], small_ppo(), TrainBatches()
    interrupt = {"on_episode_step": lambda: seen and signal.raise_signal(signal.SIGINT)}
    with pytest.raises(KeyboardInterrupt):
        fit(
            policy,
            lambda: made.append(Counter()) or made[-1],
            seen.callback,
            interrupt,
            validation_episodes=1,
        )
    assert [env.closed for env in made] == [True, True]
    assert fit(policy, Counter).history["timesteps_total"] == [30]


@pytest.mark.parametrize(
    "options",
    [
        {"epochs": -1},
        {"steps_per_epoch": 0},
        {"num_envs": 1.5},
        {"verbose": 3},
        {"validation_episode": 1},
    ],
)
def test_a_bad_argument_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        fit(small_ppo(**SPACES), Counter, **options)


def test_a_normal_run_prints_progress_lines_only_and_never_imports_ray():
    program = """
import sys, tensorflow as tf, kerasrl_cb as rl
tf.function(lambda: tf.ones(1), jit_compile=True)()
print("started", file=sys.stderr, flush=True)
policy = rl.PPO(rollout_fragment_length=32)
policy.fit("CartPole-v1", epochs=2, steps_per_epoch=1, validation_episodes=1)
assert not {"ray", "pettingzoo", "minari"} & set(sys.modules)
"""
    done = run_python("-c", program)
    line = (
        r"Epoch \d/2 \[=+\] return [\d.]+ \| val return [\d.]+ \| [\d,]+ steps/s \| \d+:\d\d left\n"
    )
    assert re.fullmatch(line * 2, done.stdout)
    assert done.stderr.endswith("started\n")


def test_on_a_terminal_the_bar_is_redrawn_in_place(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stdout", terminal := Terminal())
    monkeypatch.setattr("kerasrl_cb.callbacks.progress._SECONDS_BETWEEN_REDRAWS", 0)
    fit(small_ppo(), Counter, verbose=1)
    assert terminal.getvalue().count("\r") == 3 and terminal.getvalue().count("\n") == 1
    assert "[========........] return 5.000" in terminal.getvalue()
