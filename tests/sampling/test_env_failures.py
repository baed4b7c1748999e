import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from tests.envs_with_known_answers import Counter, Lifetimes
from tests.support import TrainBatches, fit, small_ppo


class Flaky(Counter):
    def step(self, action):
        if self.total_steps == 7:
            raise OSError("the simulator crashed")
        return super().step(action)


class FlakyAgents(Lifetimes):
    def step(self, actions):
        if (self.episode, self.t) == (2, 2):
            raise OSError("the simulator crashed")
        return super().step(actions)


@pytest.mark.parametrize("env", [Flaky, FlakyAgents])
def test_by_default_the_hook_gets_the_error_and_the_run_stops_with_it(env):
    ends = []

    def on_end(episode):
        ends.append(episode)
        episode.custom_metrics["fails on an error"] = 1

    with pytest.raises(OSError, match="simulator crashed") as raised:
        fit(small_ppo(), env, {"on_episode_end": on_end})
    assert ends[-1] is raised.value


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("env", [Flaky, FlakyAgents, lambda: SyncVectorEnv([Flaky, Counter])])
def test_a_failed_env_is_made_again_and_leaves_no_half_row(env, watched):
    seen, faults = TrainBatches(), []
    callbacks = {"on_train_result": lambda result: faults.append(result["num_faulty_episodes"])}
    watcher = {"on_postprocess_trajectory": lambda: None} if watched else None
    policy = small_ppo()
    fit(
        policy,
        env,
        seen.callback,
        callbacks,
        watcher,
        restart_failed_envs=True,
        num_envs=2,
        steps_per_epoch=60,
    )
    batch = seen.joined()
    assert faults[0] >= 4
    np.testing.assert_array_equal(batch["new_obs"], batch["obs"] + 1)
    np.testing.assert_array_equal(batch["t"], batch["obs"][:, 0])
    assert batch["truncateds"][batch["t"] == 1].any()
    assert np.isfinite(batch["advantages"]).all()


def test_an_env_that_never_works_ends_the_run_with_its_first_error():
    attempts = []

    class Broken(Counter):
        def reset(self, **options):
            attempts.append(self)
            raise OSError(f"attempt {len(attempts)}")

    with pytest.raises(OSError, match=r"attempt 1\b"):
        fit(small_ppo(), Broken, restart_failed_envs=True)
    assert all(env.closed for env in attempts)
