"""Real Ray, on loopback. Every start goes through `isolated_environment` or `local_ray`."""

import ipaddress
import os
import signal
import threading
import time
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest
from gymnasium import spaces

import kerasrl_cb as rl
from kerasrl_cb.remote import cluster as ray_cluster
from kerasrl_cb.remote.local_ray import isolated_environment
from tests.envs_with_known_answers import Counter, Lifetimes, Walk, Weighing
from tests.support import (
    ROOT,
    SPACES,
    TrainBatches,
    fit,
    same_weights,
    small_dqn,
    small_ppo,
    without_xla,
)
from tests.test_combinations import FEATURES, team_of

pytestmark = pytest.mark.xdist_group("ray")


class Mortal(Counter):
    """Kills or hangs its process in mid-fragment, once for each file that asks for it."""

    def __init__(self, config):
        super().__init__(5)
        self.orders = Path(config["orders"], str(config.worker_index))

    def step(self, action):
        if self.t == 3:
            obey(self.orders)
        return super().step(action)


def obey(path):
    if path.exists():
        order = path.read_text()
        if order != "always die":
            path.unlink()
        time.sleep(600) if order == "hang" else os.kill(os.getpid(), signal.SIGKILL)


def descendants():
    return {
        p for p in psutil.Process().children(recursive=True) if p.status() != psutil.STATUS_ZOMBIE
    }


def test_our_own_ray_is_private_and_leaves_nothing_behind(tmp_path, monkeypatch):
    from ray._private import ray_constants

    # As if the program had imported Ray with its defaults.
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setenv("HOME", str(tmp_path))
    # Ray sets this, and an earlier test's own Ray may have left it behind.
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    before, environment, during = descendants(), dict(os.environ), set()
    handler = signal.getsignal(signal.SIGTERM)

    def inspect(algorithm):
        during.update(descendants() - before)
        sockets = [c for p in (*during, psutil.Process()) for c in p.net_connections()]
        assert sum(c.status == psutil.CONN_LISTEN for c in sockets) >= 3
        for address in (end.ip for c in sockets for end in (c.laddr, c.raddr) if end):
            assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
        facts = algorithm.workers.foreach_worker(
            lambda w: (os.environ["HOME"], os.environ.get("TF_NUM_INTRAOP_THREADS"))
        )
        assert facts[1] == (str(tmp_path), "1")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(small_ppo(), Counter, {"on_train_result": inspect}, num_workers=1)
    assert signal.getsignal(signal.SIGTERM) is handler
    assert during and not [
        p for p in during if p.is_running() and p.status() != psutil.STATUS_ZOMBIE
    ]
    assert not list(tmp_path.glob("*ray*"))
    assert dict(os.environ) == environment


def test_too_many_local_workers_are_refused():
    with pytest.raises(ValueError, match="num_workers=100000 needs"):
        fit(small_ppo(), Counter, num_workers=100_000)


def test_what_cannot_be_sent_is_named():
    class Locked(rl.DefaultCallbacks):
        def __init__(self):
            self.lock = threading.Lock()

        def on_episode_end(self):
            pass

    lock = threading.Lock()
    with pytest.raises(TypeError, match="callback Locked cannot be sent"):
        fit(small_ppo(), Counter, Locked, num_workers=1)
    with pytest.raises(TypeError, match="The env.*cannot be sent"):
        fit(small_ppo(), lambda: lock and Counter(), num_workers=1)


class TestOnOneRay:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def shared_ray(cls):
        cluster = ray_cluster.Cluster(2)
        yield
        cluster.leave()

    def test_seeds_limits_and_curricula_do_not_depend_on_the_workers(self):
        policy, options = small_ppo(held_noise=1.0), {"num_workers": 2, "num_envs": 2}
        play = {"num_episodes": 7, "seed": 3, "explore": True, "per_episode": True}
        logs = policy.evaluate("CartPole-v1", **play)
        assert policy.evaluate("CartPole-v1", **play, **options) == logs

        def shorten(runner):
            runner.config.environment(env_config={"length": 2})
            runner.make_env()

        options |= {"max_steps": 50, "validation_episodes": 2}
        with rl.Algorithm(policy := small_ppo(), Counter, **options) as run:
            run.eval_env_runner_group.foreach_env_runner(shorten, remote_worker_ids=[2])
            result = run.train()
            assert result["evaluation"]["hist_stats"]["episode_lengths"] == [5, 2]
            assert result["episode_len_mean"] == 5 and run.is_finished
            assert run.workers.foreach_worker_with_id(lambda i, _: i, local_worker=False) == [1, 2]
        assert 50 <= policy.timestep < 54

    @pytest.mark.parametrize("feature", FEATURES)
    def test_the_features_for_harder_problems(self, feature):
        model, env = team_of(feature, rollout_fragment_length=12)
        logs = fit(model, env, num_workers=1, epochs=2).history
        assert np.isfinite(logs["loss"]).all() and logs["b/skipped_updates"] == [0, 0]

    def test_workers_run_ahead_and_a_dead_one_is_replaced(self, tmp_path):
        policy, seen = small_ppo(rl.APPO, lr=0.05), TrainBatches()
        options = {"num_workers": 2, "num_envs": 1, "steps_per_epoch": 100, "max_steps": 395}
        with rl.Algorithm(
            policy, Mortal, env_config={"orders": tmp_path}, callbacks=seen.callback, **options
        ) as run:
            assert 0 < run.train()["policy_lag"] <= 1
            (tmp_path / "1").write_text("die")
            while (tmp_path / "1").exists() and not run.is_finished:
                run.train()
            assert len(run.workers.foreach_env(lambda env: 0)) == 3
            while not run.is_finished:
                assert run.train()["policy_lag"] <= 1
        rows = seen.joined()
        assert rows.count == policy.timestep and 395 <= rows.count < 397
        assert not np.allclose(rows["action_logp"], rows["behavior_logp"])

    def test_a_slow_worker_delays_nobody_and_its_old_rows_are_dropped(self, tmp_path):
        class Held(Counter):
            def __init__(self, config):
                super().__init__()
                self.gate = tmp_path / ("open" if config.worker_index == 2 else "")

            def step(self, action):
                while not self.gate.exists():
                    time.sleep(0.01)
                return super().step(action)

        with rl.Algorithm(
            small_ppo(rl.APPO), Held, num_workers=2, num_envs=1, steps_per_epoch=100
        ) as run:
            assert run.train()["timesteps_total"] == 100
            (tmp_path / "open").touch()
            run.workers.sync_weights()
            assert run.train()["num_dropped_steps"] >= 10

    def test_hindsight_joins_episodes_across_rounds(self):
        policy = small_dqn(hindsight=True, gamma=0.5, n_step=2, rollout_fragment_length=5)
        fit(policy, Walk, num_workers=2, steps_per_epoch=140)
        Walk.check_relabelled(policy.replay_buffer.sample(3000), 2)

    def test_metrics_merge_exactly_and_failed_workers_are_replaced(self, tmp_path):
        def on_end(episode, worker, metrics_logger):
            episode.custom_metrics["worker"] = worker.worker_index
            episode.hist_data["pid"], episode.media["pid"] = [os.getpid()], os.getpid()
            metrics_logger.log_value("ends", 1, reduce="sum")

        recreated, seen, policy = [], TrainBatches(), small_ppo()
        hooks = {
            "on_episode_end": on_end,
            "on_workers_recreated": lambda worker_ids, is_evaluation: recreated.append(
                (worker_ids, is_evaluation)
            ),
            "on_env_runners_recreated": lambda env_runner_indices: recreated.append(
                env_runner_indices
            ),
        }
        callbacks = [hooks, seen.callback, keras.callbacks.CSVLogger(tmp_path / "log.csv")]
        options = {"num_workers": 2, "num_envs": 1, "steps_per_epoch": 20, "worker_timeout_s": 4}
        with rl.Algorithm(
            policy, Mortal, env_config={"orders": tmp_path}, callbacks=callbacks, **options
        ) as run:
            result = run.train()
            assert (result["custom_metrics"]["worker_mean"], result["env_runners"]["ends"]) == (
                1.5,
                4,
            )
            assert result["hist_stats"]["pid"] == result["episode_media"]["pid"]
            assert len({*result["episode_media"]["pid"], os.getpid()}) == 3
            assert run.workers.foreach_env(lambda env: env.total_steps) == [[], [10], [10]]

            (tmp_path / "1").write_text("die")
            (tmp_path / "2").write_text("hang")
            result = run.train()
            assert recreated == [([1, 2], False), [1, 2]]
            assert (result["timesteps_total"], result["num_healthy_workers"]) == (40, 2)
            np.testing.assert_array_equal(seen.joined()["new_obs"], seen.joined()["obs"] + 1)
            facts = run.workers.foreach_worker(
                lambda w: (w.get_policy().get_weights(), w.env_context.recreated_worker)
            )
            assert all(same_weights(weights, policy) and is_new for weights, is_new in facts[1:])
            assert run.evaluate(5)["episodes_this_iter"] == 5

    def test_a_seed_reproduces_with_several_agents_memory_replay_and_a_new_policy(self):
        def run():
            dqn = without_xla(rl.DQN(hidden_units=[4], learning_starts=0))
            model = rl.MultiAgentPolicy({"a": small_ppo(use_lstm=True, lstm_cell_size=4), "b": dqn})

            def grow(algorithm):
                if algorithm.iteration == 1:
                    algorithm.add_policy(
                        "c", rl.RandomPolicy, policy_mapping_fn={"a": "a", "b": "c"}
                    )

            logs = fit(
                model,
                Lifetimes,
                {"on_train_result": grow},
                num_workers=1,
                epochs=2,
                validation_episodes=1,
            ).history
            assert logs["val_c/episode_return_mean"][1] == 4
            assert int(dqn.optimizer.iterations) == 64 // 4
            return model

        assert same_weights(run(), run())

    def test_the_other_algorithms_learn_from_a_worker_whose_env_fails_once(self):
        class Flaky(Lifetimes):
            action_space, has_failed = spaces.Box(-1, 1, (1,)), False

            def step(self, actions):
                if self.episode == 2 and not Flaky.has_failed:
                    Flaky.has_failed = True
                    raise OSError("The simulator went away.")
                return super().step(actions)

        small = {"hidden_units": [4], "rollout_fragment_length": 16}
        replay = small | {"learning_starts": 0, "train_batch_size": 4}
        policies = {"PG": rl.PG(**small), "A2C": rl.A2C(**small)}
        policies |= {"SAC": rl.SAC(**replay), "TD3": rl.TD3(**replay)}
        model = without_xla(rl.MultiAgentPolicy(policies, seed=0))
        options = {"num_workers": 1, "num_envs": 1, "steps_per_epoch": 1}
        agents = dict.fromkeys(policies, (0, 4, 1))
        with rl.Algorithm(model, lambda: Flaky(agents), restart_failed_envs=True, **options) as run:
            assert run.train()["num_faulty_episodes"] == 1
            run.workers.sync_weights()
            _, remote = run.workers.foreach_worker(lambda worker: worker.model.get_weights())
        assert all(int(policy.optimizer.iterations) for policy in policies.values())
        assert same_weights(model, remote)

    def test_repeated_failure_ends_the_run_with_the_first_cause(self, tmp_path, monkeypatch):
        monkeypatch.setattr("kerasrl_cb.remote.workers.MAX_FAILURES_IN_A_ROW", 2)
        (tmp_path / "1").write_text("always die")
        with pytest.raises(RuntimeError, match="Worker 1 failed 2 times.*first cause.*died"):
            fit(small_ppo(), Mortal, env_config={"orders": tmp_path}, num_workers=1)

    def test_workers_follow_configure_and_refuse_their_own(self):
        with rl.Algorithm(small_ppo(), Counter, num_workers=1, steps_per_epoch=10) as run:
            run.train()
            run.get_policy().configure(gamma=0.0, lambda_=0.0)
            batch = run.workers.foreach_worker(lambda w: w.worker_index and w.sample())[1]
            np.testing.assert_allclose(batch["value_targets"], 1.0, atol=1e-5)
            assert run.workers.foreach_worker(lambda w: w.config["gamma"]) == [0, 0]
            with pytest.raises(RuntimeError, match="hook of the driver"):
                run.workers.foreach_worker(
                    lambda w: w.worker_index and w.get_policy().configure(gamma=0.5).name
                )

    def test_workers_follow_a_checkpoint_with_other_networks(self, tmp_path):
        fit(small_ppo(), Counter, rl.callbacks.Checkpoint(tmp_path))
        bare = without_xla(rl.PPO())
        fit(bare, Counter, rl.callbacks.Checkpoint(tmp_path), epochs=2, num_workers=1)
        assert bare.config["hidden_units"] == (8,) and bare.timestep == 40

    def test_an_instance_reaches_the_workers_as_it_is_now(self):
        env = Weighing()
        env.gravity = -1.0
        history = fit(small_ppo(), env, num_workers=1, validation_episodes=1).history
        assert history["episode_return_mean"] == history["val_episode_return_mean"] == [-5.0]

    def test_an_envs_error_reaches_the_driver(self):
        with pytest.raises(TypeError, match="Raised by the env Counter"):
            fit(small_ppo(), lambda: Counter(None), num_workers=1)

    def test_recorded_data_is_evaluated_through_a_failure(self, tmp_path):
        class Fragile(rl.BC):
            def loss_noise(self, count, generator):
                obey(tmp_path / "order")
                return {}

        policy, data, recreated = Fragile(**SPACES), (np.ones((5, 1)), np.ones(5, int)), []
        expected = policy.evaluate(data)
        (tmp_path / "order").write_text("die")
        hook = {
            "on_offline_eval_runners_recreated": lambda offline_eval_runner_indices: (
                recreated.append(offline_eval_runner_indices)
            )
        }
        assert policy.evaluate(data, num_workers=1, callbacks=hook) == pytest.approx(expected)
        assert recreated == [[1]]


def test_a_two_node_cluster_loses_a_node(monkeypatch):
    import ray
    from ray.cluster_utils import Cluster

    monkeypatch.setattr(ray_cluster, "_SECONDS_TO_FREE_A_CPU", 2.0)
    with isolated_environment():
        node = {"num_cpus": 1, "object_store_memory": 100_000_000}
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        try:
            second = cluster.add_node(**node)
            with monkeypatch.context() as patch:
                patch.setenv("RAY_ADDRESS", cluster.address)
                with pytest.raises(ValueError, match="needs 3 CPUs, but the Ray cluster has 2"):
                    fit(small_ppo(), Counter, num_workers=3)
                assert not ray.is_initialized()
            ray.init(address=cluster.address)
            with rl.Algorithm(
                small_ppo(), Counter, num_workers=2, num_envs=1, steps_per_epoch=20
            ) as run:
                nodes = run.workers.foreach_worker(
                    lambda _: ray.get_runtime_context().get_node_id()
                )
                assert len(set(nodes[1:])) == 2
                cluster.remove_node(second)
                with pytest.warns(UserWarning, match="no free CPU"):
                    assert run.train()["num_healthy_workers"] == 1
                cluster.add_node(**node)
                assert [run.train()["num_healthy_workers"] for _ in range(2)][-1] == 2
            assert ray.is_initialized()

            group = ray.util.placement_group([{"CPU": 1}] * 2)
            strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)
            variables = {"env_vars": {"PYTHONPATH": str(ROOT)}}
            trial = ray.remote(lambda: len(fit(small_ppo(), Counter, num_workers=1).epoch))
            trial = trial.options(scheduling_strategy=strategy, runtime_env=variables)
            assert ray.get(trial.remote(), timeout=200) == 1
        finally:
            ray.shutdown()
            cluster.shutdown()
