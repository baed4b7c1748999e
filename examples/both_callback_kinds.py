"""Keras's callbacks watch a metric that an RLlib-style callback makes."""

from pathlib import Path

import keras

import kerasrl_cb as rl


class Drift(rl.DefaultCallbacks):
    def on_episode_end(self, *, episode, **kwargs):
        episode.custom_metrics["drift"] = abs(episode.last_observation_for()[0])


def main(epochs=10, steps_per_epoch=10_000, folder=Path("outputs")):
    callbacks = [
        Drift(),
        keras.callbacks.EarlyStopping("val_episode_return_mean", patience=3),
        keras.callbacks.ModelCheckpoint(
            folder / "steadiest.keras", "val_drift_mean", mode="min", save_best_only=True
        ),
        keras.callbacks.CSVLogger(folder / "log.csv"),
    ]
    history = rl.PPO(seed=0).fit(
        "CartPole-v1",
        epochs=epochs,
        steps_per_epoch=steps_per_epoch,
        validation_episodes=5,
        callbacks=callbacks,
    )
    rl.plot_history(history, path=folder / "history.png")
    steadiest = keras.models.load_model(folder / "steadiest.keras")
    return steadiest.evaluate("CartPole-v1", num_episodes=30, explore=True)["episode_return_mean"]


if __name__ == "__main__":
    print(main())
