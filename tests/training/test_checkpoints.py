import csv

import keras
import numpy as np
import pytest
from keras import callbacks

import kerasrl_cb as rl
from tests.envs_with_known_answers import Counter, Lifetimes
from tests.support import SPACES, each_epoch, fit, same_weights, small_ppo, without_xla


def crash_after(last_epoch):
    return each_epoch(lambda epoch, _: 1 / (last_epoch - epoch))


def scores(*values):
    return {
        "on_train_result": lambda result: result.update(
            score=values[result["training_iteration"] - 1]
        )
    }


def test_a_killed_run_resumes_with_its_best_file_its_patience_and_its_log(tmp_path):
    def run(*extra):
        policy = small_ppo()
        stopping = callbacks.EarlyStopping(
            "score", mode="max", patience=3, restore_best_weights=True
        )
        listed = [
            rl.callbacks.Checkpoint(tmp_path / "run", keep=2),
            callbacks.ModelCheckpoint(
                tmp_path / "best.keras", "score", mode="max", save_best_only=True
            ),
            callbacks.CSVLogger(tmp_path / "log.csv", append=True),
        ]
        return policy, fit(
            policy, Counter, *listed, stopping, scores(1, 5, 2, 3, 4, 9), *extra, epochs=6
        )

    with pytest.raises(ZeroDivisionError):
        run(crash_after(3))
    loaded = []
    policy, history = run(
        {"on_checkpoint_loaded": lambda algorithm: loaded.append(algorithm.iteration)}
    )
    assert (loaded, history.epoch, history.history["score"]) == (
        [3],
        [0, 1, 2, 3, 4],
        [1, 5, 2, 3, 4],
    )
    best = keras.models.load_model(tmp_path / "best.keras")
    assert best.timestep == 40 and same_weights(best, policy)
    with (tmp_path / "log.csv").open() as file:
        assert [(row["epoch"], row["score"]) for row in csv.DictReader(file)] == [
            (str(e), f"{s}.0") for e, s in enumerate([1, 5, 2, 3, 4])
        ]
    assert len(list((tmp_path / "run").glob("checkpoint-0*"))) == 2

    again, history = run()
    assert (again.timestep, len(history.epoch)) == (100, 5) and same_weights(again, best)


def test_a_best_file_from_an_epoch_without_a_checkpoint_is_kept(tmp_path):
    def run(values, *extra):
        best = callbacks.ModelCheckpoint(
            tmp_path / "best.keras", "score", mode="max", save_best_only=True
        )
        fit(
            small_ppo(),
            Counter,
            rl.callbacks.Checkpoint(tmp_path),
            best,
            scores(*values),
            *extra,
            epochs=2,
        )
        return best.best

    with pytest.raises(ZeroDivisionError):
        run([1, 9], crash_after(1))
    assert run([1, 2]) == 9


def test_replay_windows_streams_and_callback_state_come_back(tmp_path):
    def open_run():
        policy = without_xla(
            rl.DQN(hidden_units=[4], learning_starts=8, n_step=2, prioritized_replay=True, seed=0)
        )
        total = {
            "on_episode_end": lambda metrics_logger: metrics_logger.log_value(
                "n", 1, reduce="lifetime_sum"
            )
        }
        re3 = rl.callbacks.RE3UpdateCallbacks(k_nn=2)
        return rl.Algorithm(policy, "CartPole-v1", callbacks=[re3, total], steps_per_epoch=64)

    with open_run() as first, open_run() as second:
        first.train()
        first.save(tmp_path)
        results = []
        for run in (first, second):
            run.restore(str(tmp_path))
            results.append(run.train())
    assert same_weights(first.model, second.model)
    assert len(second.model.replay_buffer) == 128
    assert results[0]["hist_stats"] == results[1]["hist_stats"]
    assert (
        results[1]["env_runners"]["n"]
        == results[1]["episodes_total"]
        > results[1]["episodes_this_iter"]
    )
    assert second.callbacks[0].get_state() == first.callbacks[0].get_state()


def test_policies_added_in_mid_run_come_back(tmp_path):
    def open_run():
        return rl.Algorithm(rl.MultiAgentPolicy({"a": small_ppo(), "b": small_ppo()}), Lifetimes)

    with open_run() as first, open_run() as second:
        added = first.add_policy(
            "c", rl.PPO, policy_mapping_fn={"a": "a", "b": "c"}, policies_to_train=["a"]
        )
        first.save(tmp_path)
        second.restore(tmp_path)
        assert same_weights(second.get_policy("c"), added)
        assert (second.model.policy_mapping_fn["b"], second.model.policies_to_train) == ("c", ["a"])


def test_a_bad_checkpoint_changes_nothing_and_other_files_stay(tmp_path, monkeypatch):
    (tmp_path / "checkpoint-notes.npz").write_text("mine")
    with rl.Algorithm(small_ppo(hidden_units=[3]), Counter) as other:
        other.save(tmp_path)
        path = other.save(tmp_path)
    assert sorted(p.name for p in tmp_path.iterdir()) == [
        "checkpoint-00000002.npz",
        "checkpoint-notes.npz",
    ]
    policy = small_ppo(**SPACES)
    before = policy.get_weights()
    with rl.Algorithm(policy, Counter) as run:
        with pytest.raises(ValueError, match="do not match"):
            run.restore(tmp_path)
        with open(path, "r+b") as file:
            file.truncate(500)
        with pytest.raises(ValueError, match="truncated"):
            run.restore(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr("kerasrl_cb.utils.archive.FORMAT_VERSION", 99)
            run.save(tmp_path)
        with pytest.raises(ValueError, match="version 99.*Upgrade"):
            run.restore(tmp_path)
        with pytest.raises(FileNotFoundError):
            run.restore(tmp_path / "nothing")
    assert same_weights(policy, before)


def test_schedules_go_on_after_a_reload(tmp_path):
    def make():
        return small_ppo(
            lr_schedule=[(0, 0.1), (100, 0.0)], entropy_coeff=0.5, entropy_coeff_schedule=200
        )

    halved = make()
    fit(halved, Counter, epochs=2)
    halved.save(tmp_path / "half.keras")
    rest = fit(keras.models.load_model(tmp_path / "half.keras"), Counter, epochs=2).history
    np.testing.assert_allclose(rest["cur_lr"], [0.04, 0.02], rtol=1e-6)
    np.testing.assert_allclose(rest["entropy_coeff"], [0.35, 0.3], rtol=1e-6)
