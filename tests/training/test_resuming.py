"""A rerun resumes the run that the script describes, or says why not."""

import keras
import pytest

import kerasrl_cb as rl
from kerasrl_cb.callbacks import Checkpoint
from tests.envs_with_known_answers import Counter, Lifetimes
from tests.support import SPACES, each_epoch, fit, same_weights, small_dqn, small_ppo, without_xla


def encoder(activation):
    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, activation)])


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("lr", 1e-3, 1e-4),
        ("seed", 0, 1),
        ("activation", "tanh", "relu"),
        ("encoder", "tanh", "relu"),
    ],
)
def test_other_settings_are_refused_by_name(name, first, second, tmp_path):
    make = encoder if name == "encoder" else lambda value: value
    fit(small_ppo(**{name: make(first)}), Counter, Checkpoint(tmp_path))
    other = small_ppo(**{name: make(second)})
    with pytest.raises(ValueError, match=f"`{name}` is .*{second}.* here, and .*{first}.* there"):
        fit(other, Counter, Checkpoint(tmp_path), epochs=2)
    assert other.timestep == 0


def test_a_teams_policy_with_other_settings_is_named(tmp_path):
    def team(gamma):
        return rl.MultiAgentPolicy({"a": small_ppo(), "b": small_ppo(gamma=gamma)})

    fit(team(0.5), Lifetimes, Checkpoint(tmp_path))
    with pytest.raises(ValueError, match="'b'.*`gamma`"):
        fit(team(0.6), Lifetimes, Checkpoint(tmp_path))


@pytest.mark.parametrize("spaces", [{}, SPACES])
def test_what_the_script_leaves_out_comes_from_the_file(spaces, tmp_path):
    first = small_dqn(n_step=2, lr=0.01, activation="tanh", dueling=False)
    fit(first, Counter, Checkpoint(tmp_path))
    bare = without_xla(rl.DQN(**spaces))
    fit(bare, Counter, Checkpoint(tmp_path))
    assert same_weights(bare, first) and len(bare.replay_buffer) == 20
    assert dict(bare.config) | SPACES == dict(first.config) | SPACES
    assert fit(bare, Counter, Checkpoint(tmp_path), epochs=2).history["cur_lr"] == pytest.approx(
        [0.01, 0.01]
    )
    assert bare.timestep == 40


def test_what_a_callback_configured_or_froze_comes_back(tmp_path):
    def run(epochs):
        policy = small_ppo(gamma=0.9)

        def change(epoch, logs):
            if epoch == 0:
                policy.configure(gamma=0.5).policy_network.trainable = False

        fit(policy, Counter, each_epoch(change), Checkpoint(tmp_path), epochs=epochs)
        return policy

    for policy in map(run, (1, 2, 3)):
        assert policy.config["gamma"] == 0.5 and not policy.policy_network.trainable


def test_newer_training_is_never_thrown_away(tmp_path):
    policy, other = small_ppo(), small_ppo()
    fit(policy, Counter, Checkpoint(tmp_path))
    fit(policy.configure(lr=0.0), Counter, epochs=3)
    fit(policy, Counter, Checkpoint(tmp_path), epochs=2)
    assert policy.timestep == 100 and policy.config["lr"] == 0
    fit(other, Counter, epochs=6)
    with pytest.raises(ValueError, match="at step 120.*back to step 100"):
        fit(other, Counter, Checkpoint(tmp_path), epochs=3)


def test_a_stopped_run_goes_on_when_more_epochs_are_asked_for(tmp_path, capsys):
    def run(epochs, *callbacks):
        fit(policy := small_ppo(), Counter, Checkpoint(tmp_path), *callbacks, epochs=epochs)
        return policy.timestep, capsys.readouterr().out

    class TimeLimit(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.model.stop_training = True

    assert run(2, TimeLimit()) == (20, "")
    for epochs, timestep, start in (
        (2, 20, "Nothing to train: a callback stopped"),
        (3, 60, "Resuming after epoch 1"),
        (3, 60, "Nothing to train: epoch 3"),
    ):
        steps, printed = run(epochs)
        assert steps == timestep and printed.startswith(start) and printed.count("\n") == 1


def test_a_second_run_in_one_folder_is_refused_at_its_start(tmp_path):
    second = small_ppo()
    with rl.Algorithm(small_ppo(), Counter, callbacks=Checkpoint(tmp_path)):
        with pytest.raises(RuntimeError, match="Another run"):
            fit(second, Counter, Checkpoint(tmp_path))
        assert second.timestep == 0
    fit(second, Counter, Checkpoint(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-00000001.npz"]
