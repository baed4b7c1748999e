"""KerasTuner's stock random search over `policy.fit`. Needs `pip install keras-tuner`."""

from pathlib import Path

import keras_tuner

import kerasrl_cb as rl


def build(choices):
    return rl.PPO(
        lr=choices.Float("lr", 1e-4, 1e-2, sampling="log"),
        hidden_units=[choices.Choice("width", [32, 64])] * 2,
        seed=0,
    )


def main(env="Acrobot-v1", trials=6, epochs=2, steps_per_epoch=10_000, folder=Path("outputs")):
    objective = keras_tuner.Objective("val_episode_return_mean", "max")
    tuner = keras_tuner.RandomSearch(
        build, objective, trials, seed=0, directory=folder, overwrite=True
    )
    tuner.search(env, epochs=epochs, steps_per_epoch=steps_per_epoch, validation_episodes=2)
    print(tuner.get_best_hyperparameters()[0].values)
    return tuner.oracle.get_best_trials()[0].score


if __name__ == "__main__":
    main()
