"""rejax: the env and the learner in one JAX program, with no evaluation and no callbacks."""

import os
from typing import Any

from benchmarks.contenders.timing import Stopwatch, main
from benchmarks.workloads import LEARNING_STARTS, TARGET_PERIOD, Workload

# So that its returns to Python cost nothing.
STEPS_PER_CALL = 4096


def settings(workload: Workload) -> dict[str, Any]:
    if workload.algorithm == "DQN":
        own = {"batch_size": workload.minibatch, "fill_buffer": LEARNING_STARTS, "ddqn": False}
        own |= {"target_update_freq": TARGET_PERIOD, "polyak": 0}
        return own | {"agent_kwargs": {"activation": "relu"}}
    count = workload.steps_per_round // workload.minibatch
    own = {"num_steps": workload.fragment, "num_minibatches": count}
    return own | ({"agent_kwargs": {"activation": "tanh"}} if workload.algorithm == "PPO" else {})


def run(workload: Workload, stopwatch: Stopwatch, threads: int) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    import jax
    import rejax

    algorithm = getattr(rejax, workload.algorithm).create(
        env="CartPole-v1",
        num_envs=workload.num_envs,
        num_epochs=workload.passes,
        **settings(workload),
    )
    rounds = max(STEPS_PER_CALL // workload.steps_per_round, 1)

    @jax.jit
    def train(state: Any) -> Any:
        return jax.lax.fori_loop(0, rounds, lambda _, own: algorithm.train_iteration(own), state)

    state = algorithm.init_state(jax.random.PRNGKey(0))
    while not stopwatch.is_done(int(state.global_step)):
        state = train(state)


if __name__ == "__main__":
    main(run)
