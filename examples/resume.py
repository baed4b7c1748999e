"""Stop this at any moment and run it again: it goes on from its last finished epoch."""

from pathlib import Path

import keras

import kerasrl_cb as rl


def main(epochs=10, steps_per_epoch=5_000, folder=Path("outputs")):
    policy = rl.DQN(seed=0)
    callbacks = [
        rl.callbacks.Checkpoint(folder / "dqn_run"),
        keras.callbacks.CSVLogger(folder / "dqn_run" / "log.csv", append=True),
    ]
    history = policy.fit(
        "CartPole-v1", epochs=epochs, steps_per_epoch=steps_per_epoch, callbacks=callbacks
    )
    return history.history


if __name__ == "__main__":
    main()
