import csv
import http.server
import json
import threading

import keras
import numpy as np
import pytest
from keras import callbacks
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import kerasrl_cb as rl
from tests.envs_with_known_answers import Counter
from tests.support import SPACES, adds, each_epoch, fit, same_weights, small_ppo


def read_csv(path, **options):
    with path.open(newline="") as file:
        return list(csv.DictReader(file, **options))


def saved_timestep(path):
    return keras.models.load_model(path).timestep


def test_monitors_wait_for_the_first_real_return_and_maximise_it(tmp_path):
    class Growing(Counter):
        def reset(self, **options):
            self.length = {5: 25, 25: 30, 30: 2, 2: 2}[self.length]
            return super().reset(**options)

    path = tmp_path / "best.keras"
    stopping = callbacks.EarlyStopping("episode_return_max", patience=2)
    best = callbacks.ModelCheckpoint(path, "episode_return_mean", save_best_only=True)
    logs = fit(small_ppo(), Growing, stopping, best, epochs=9).history
    np.testing.assert_array_equal(logs["episode_return_max"], [np.nan, 25, 30, 30, 30])
    assert saved_timestep(path) == 40


def test_restoring_the_best_weights_rewinds_normalisers_but_not_the_timestep():
    policy, weights = small_ppo(), []
    stopping = callbacks.EarlyStopping("score", mode="max", patience=1, restore_best_weights=True)
    note = each_epoch(lambda *_: weights.append(policy.get_weights()))
    fit(policy, "CartPole-v1", adds("score", [1, 2, 0]), note, stopping, epochs=9)
    assert same_weights(policy, weights[1]) and not same_weights(policy, weights[2])
    assert (float(policy.reward_moments.count), policy.timestep) == (40, 60)


def test_the_best_file_survives_epochs_without_validation(tmp_path):
    path = tmp_path / "best.keras"
    best = callbacks.ModelCheckpoint(path, "val_episode_return_mean", save_best_only=True)
    logs = fit(
        small_ppo(), Counter, best, epochs=5, validation_episodes=1, validation_freq=2
    ).history
    np.testing.assert_array_equal(logs["val_episode_return_mean"], [np.nan, 5, np.nan, 5, np.nan])
    assert saved_timestep(path) == 40


def test_checkpoints_per_epoch_per_batch_and_of_weights(tmp_path):
    policy = small_ppo()
    savers = [
        callbacks.ModelCheckpoint(tmp_path / "epoch{epoch}.keras", "episode_len_mean"),
        callbacks.ModelCheckpoint(
            tmp_path / "batch{epoch}-{batch}.weights.h5", save_freq=3, save_weights_only=True
        ),
        callbacks.ModelCheckpoint(
            tmp_path / "best.keras", "episode_return_mean", save_freq=1, save_best_only=True
        ),
    ]
    fit(policy, Counter, *savers, epochs=2)
    assert {p.name for p in tmp_path.iterdir()} == {
        "epoch1.keras",
        "epoch2.keras",
        "batch2-1.weights.h5",
        "best.keras",
    }
    policy.load_weights(tmp_path / "batch2-1.weights.h5")
    assert (policy.timestep, saved_timestep(tmp_path / "best.keras")) == (30, 10)


def test_a_monitor_that_never_appears_is_reported():
    with pytest.warns(UserWarning, match="`val_loss` is not in the logs"):
        fit(rl.RandomPolicy(), Counter, callbacks.EarlyStopping(), validation_episodes=1)


def test_backup_and_restore_resumes_after_an_error(tmp_path):
    backup = tmp_path / "backup"
    with pytest.raises(ZeroDivisionError):
        fit(
            small_ppo(),
            Counter,
            callbacks.BackupAndRestore(backup),
            each_epoch(lambda epoch, _: 1 / (1 - epoch)),
            epochs=4,
        )
    policy = small_ppo()
    history = fit(policy, Counter, callbacks.BackupAndRestore(backup), epochs=4)
    assert (history.epoch, policy.timestep, int(policy.optimizer.iterations)) == ([2, 3], 80, 8)
    assert not backup.exists()
    assert fit(policy, Counter).epoch == [0]


def test_a_late_key_lines_up_in_history_and_csv(tmp_path):
    path, own_history = tmp_path / "log.csv", callbacks.History()
    late = adds("=late", [None, None, 7, None])
    history = fit(
        small_ppo(), Counter, callbacks.CSVLogger(path, separator=";"), own_history, late, epochs=4
    )
    assert history is own_history
    np.testing.assert_array_equal(history.history["=late"], [np.nan, np.nan, 7, np.nan])
    assert [row["'=late"] for row in read_csv(path, delimiter=";")] == ["NA", "NA", "7.0", "NA"]


@pytest.mark.parametrize(
    "text",
    [
        "epoch,old,loss\n0,1,2\n",
        "\ufeffEpoch, old,LOSS\r\n\r\n0,1,2\r\n,,\r\n",
        "epoch,old,loss\n0,1,2",
    ],
)
def test_appending_keeps_rows_under_their_header(tmp_path, text):
    path = tmp_path / "log.csv"
    path.write_text(text)
    logs = fit(small_ppo(), Counter, callbacks.CSVLogger(path, append=True)).history
    assert [(row["old"], float(row["loss"])) for row in read_csv(path)] == [
        ("1", 2),
        ("NA", logs["loss"][0]),
    ]


def test_appending_with_the_wrong_separator_changes_nothing(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("epoch;loss\n0;1\n")
    with pytest.raises(ValueError, match="separator"):
        fit(small_ppo(), Counter, callbacks.CSVLogger(path, append=True))
    assert path.read_text() == "epoch;loss\n0;1\n"


def test_tensorboard_gets_scalars_histograms_and_images(tmp_path):
    def on_end(episode):
        episode.hist_data["angles"] = [0.1, np.nan]
        episode.media.update(frame=np.zeros((8, 8, 3), np.uint8), note="not a picture")

    board = callbacks.TensorBoard(tmp_path, histogram_freq=1, update_freq="batch")
    fit(small_ppo(), Counter, board, {"on_episode_end": on_end}, validation_episodes=1)
    for folder in ("train", "validation"):
        events = EventAccumulator(str(tmp_path / folder)).Reload()
        assert "epoch_episode_return_mean" in events.PluginTagToContent("scalars")
        assert "angles" in events.PluginTagToContent("histograms")
        assert list(events.PluginTagToContent("images")) == ["frame"]


@pytest.mark.parametrize("by_callback", [False, True])
def test_either_way_of_setting_the_rate_reaches_the_compiled_update(by_callback):
    policy = small_ppo(lr_schedule=None if by_callback else [(20, 0.01), (21, 0.0)])
    scheduler = (
        callbacks.LearningRateScheduler(lambda epoch: [0.01, 0.0][epoch]) if by_callback else None
    )
    kernels = []
    note = each_epoch(lambda *_: kernels.append(policy.policy_network.head.kernel.numpy()))
    logs = fit(policy, Counter, scheduler, note, epochs=2).history
    assert logs["cur_lr"] == pytest.approx([0.01, 0.0])
    np.testing.assert_array_equal(*kernels)


def test_both_ways_together_are_an_error_that_names_both():
    policy = small_ppo(lr_schedule=[(0, 0.01)])
    with pytest.raises(ValueError, match="lr_schedule.*ReduceLROnPlateau"):
        fit(policy, Counter, callbacks.ReduceLROnPlateau("loss"))
    with pytest.raises(ValueError, match="lr_schedule.*a callback"):
        fit(
            policy,
            Counter,
            each_epoch(lambda *_: policy.optimizer.learning_rate.assign(0.5)),
            epochs=2,
        )


def test_reduce_on_plateau():
    plateau = callbacks.ReduceLROnPlateau("episode_return_mean", factor=0.5, patience=1)
    assert fit(small_ppo(lr=0.5), Counter, plateau, epochs=4).history["cur_lr"] == [
        0.5,
        0.5,
        0.25,
        0.125,
    ]


def test_terminate_on_nan_stops_a_run_whose_update_was_skipped():
    policy = small_ppo(**SPACES)
    before = [w.numpy() for w in policy.trainable_weights]
    spoil = {"on_learn_on_batch": lambda train_batch: train_batch["rewards"].fill(np.nan)}
    logs = fit(policy, Counter, spoil, callbacks.TerminateOnNaN(), epochs=3).history
    assert (logs["timesteps_total"], logs["skipped_updates"]) == ([10], [1])
    assert same_weights([w.numpy() for w in policy.trainable_weights], before)
    assert all(np.isfinite(w).all() for w in policy.get_weights())


def test_ema_weights_are_swapped_in_to_validate_and_kept_at_the_end():
    policy, seen = small_ppo(), {}
    policy.compile(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.9), jit_compile=False)

    def note(name):
        return lambda *_: seen.update({name: policy.value_network.head.bias.numpy()[0]})

    notes = callbacks.LambdaCallback(
        on_train_batch_end=note("raw"), on_test_begin=note("ema"), on_epoch_end=note("after")
    )
    fit(policy, Counter, callbacks.SwapEMAWeights(), notes, validation_episodes=1)
    assert seen["after"] == pytest.approx(seen["raw"]) != seen["ema"]
    assert policy.value_network.head.bias.numpy()[0] == pytest.approx(seen["ema"])


def test_keras_own_progress_bar_replaces_ours(capsys):
    fit(small_ppo(), Counter, callbacks.ProgbarLogger(), verbose=2)
    printed = capsys.readouterr().out
    assert "2/2" in printed and "episode_return_mean: 5.0" in printed and "left" not in printed


def test_remote_monitor_posts_each_epoch(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    posts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monitor = callbacks.RemoteMonitor(
            f"http://127.0.0.1:{server.server_port}", send_as_json=True
        )
        fit(small_ppo(), lambda: Counter(30), monitor, epochs=2)
        server.shutdown()
    assert [post.get("episode_return_mean") for post in posts] == [None, 30]


def test_test_and_predict_hooks():
    fired = []
    names = [
        f"on_{kind}_{when}"
        for kind in ("test", "predict")
        for when in ("begin", "batch_begin", "batch_end", "end")
    ]
    listener = callbacks.LambdaCallback(
        **{name: lambda *_, name=name: fired.append(name) for name in names}
    )
    policy = small_ppo()
    policy.evaluate(Counter, num_episodes=1, callbacks=listener)
    assert policy.predict(np.zeros((3, 1)), callbacks=[listener]).shape == (3,)
    assert fired == names
