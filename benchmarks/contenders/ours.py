"""kerasrl_cb, through `fit`, with its default runners, precision and threads."""

from collections.abc import Sequence
from typing import Any

import keras

import kerasrl_cb as rl
from benchmarks.contenders.timing import Stopwatch, main
from benchmarks.workloads import LEARNING_STARTS, TARGET_PERIOD, Workload, make_env


def make_policy(workload: Workload, seed: int = 0) -> rl.Policy:
    settings: dict[str, Any] = {
        "hidden_units": workload.hidden_units,
        "rollout_fragment_length": workload.fragment,
        "seed": seed,
        # The peers have neither.
        "held_noise": 0.0,
        "weight_averaging_steps": 0,
    }
    if workload.algorithm in ("PPO", "APPO", "PQN"):
        settings |= {"minibatch_size": workload.minibatch, "num_sgd_iter": workload.passes}
    else:
        settings |= {"train_batch_size": workload.minibatch, "gradient_steps": workload.passes}
        settings |= {"learning_starts": LEARNING_STARTS, "n_step": 1}
        settings |= {"normalize_observations": False, "normalize_rewards": False}
    if workload.algorithm in ("PPO", "APPO"):
        settings |= {"adaptive_lr": False, "lr": 3e-4, "kl_target": 0.01}
    if workload.algorithm == "PQN":
        settings |= {"layer_norm": True}
    if workload.algorithm == "DQN":
        settings |= {"double_q": False, "dueling": False}
        # The peers clip, so we do that work too.
        settings |= {"grad_clip": 10.0, "target_network_update_freq": TARGET_PERIOD}
    if workload.lstm:
        # The peer gives actor and critic an LSTM each.
        settings |= {"use_lstm": True, "lstm_cell_size": workload.lstm, "vf_share_layers": False}
    return getattr(rl, workload.algorithm)(**settings)


def run(
    workload: Workload,
    stopwatch: Stopwatch,
    threads: int = 0,
    callbacks: Sequence[Any] = (),
    verbose: int = 0,
) -> None:
    policy = make_policy(workload)

    def after_round(*_: Any) -> None:
        if stopwatch.is_done(policy.timestep):
            policy.stop_training = True

    policy.fit(
        lambda: make_env(workload),
        epochs=10**6,
        num_envs=workload.num_envs,
        num_workers=workload.num_workers,
        callbacks=[*callbacks, keras.callbacks.LambdaCallback(on_train_batch_begin=after_round)],
        verbose=verbose,
    )


if __name__ == "__main__":
    main(run)
