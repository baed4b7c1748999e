"""RLlib's names on the objects that hooks are handed."""

import copy
import json

import gymnasium as gym
import keras
import numpy as np
import pytest

import kerasrl_cb as rl
from kerasrl_cb.rllib import ENV_RUNNER_RESULTS, RLModuleSpec
from tests.envs_with_known_answers import AnySpaces, Counter, Lifetimes
from tests.support import SPACES, fit, same_weights, sample, small_dqn, small_ppo


def running(policy, env=Counter, **options):
    return rl.Algorithm(policy, env, **{"num_envs": 2, "steps_per_epoch": 20} | options)


def team(**options):
    return rl.MultiAgentPolicy({"a": small_ppo(), "b": small_ppo(lr=0.5)}, **options)


def test_configs_have_attributes_and_rllibs_names():
    with running(policy := small_ppo(lambda_=0.5), validation_episodes=3) as algorithm:
        for config in (policy.config, algorithm.config, algorithm.env_runner.config):
            assert config.lambda_ == config["lambda"] == config.get("lambda") == 0.5
            assert config.batch_mode == "truncate_episodes" and config.num_epochs == 1
            assert config.model["fcnet_hiddens"] == (8,)
            with pytest.raises(AttributeError, match="Did you mean `gamma`"):
                _ = config.gama
            with pytest.raises(TypeError, match=r"configure\(lr="):
                config.lr = 1.0
            with pytest.raises(TypeError, match=r"configure\(lambda_="):
                config["lambda"] = 1.0
        config = algorithm.config
        assert (config.evaluation_duration, config.evaluation_duration_unit) == (3, "episodes")
        assert (config.train_batch_size, config.num_envs_per_env_runner) == (20, 2)
        assert algorithm.eval_env_runner.config.in_evaluation and not config.in_evaluation
        assert copy.deepcopy(policy.config).lambda_ == 0.5


def test_a_teams_config_has_what_its_policies_agree_on():
    with running(team(), Lifetimes) as algorithm:
        config = algorithm.config
        assert config.gamma == 0.99 and config.policies_to_train == ["a", "b"]
        with pytest.raises(AttributeError, match="differ in `lr`"):
            _ = config.lr
        config.multi_agent(policies_to_train={"b"}, policy_mapping_fn=lambda agent_id: "b")
        assert list(algorithm.train()["learners"]) == ["b"]


def test_the_result_has_both_stacks_keys_and_the_logs_have_neither():
    def mark(episode):
        episode.custom_metrics["x"] = 2

    seen, plain = [], fit(small_ppo(), Counter, {"on_episode_end": mark}, validation_episodes=2)
    hooks = {"on_episode_end": mark, "on_train_result": lambda result: seen.append(result)}
    hooks["on_evaluate_end"] = lambda evaluation_metrics: seen.append(evaluation_metrics)
    history = fit(small_ppo(), Counter, hooks, epochs=2, validation_episodes=2)
    assert history.history.keys() == plain.history.keys()
    evaluation, result = seen[-2:]
    runners = result[ENV_RUNNER_RESULTS]
    assert runners["episode_reward_mean"] == result["sampler_results"]["episode_reward_mean"] == 5
    assert runners["hist_stats"]["episode_lengths"] == [5] * 8
    assert runners["custom_metrics"]["x_mean"] == 2 and runners["num_env_steps_sampled"] == 20
    assert result["num_env_steps_sampled_lifetime"] == 40 and result["config"]["lambda"] == 0.95
    assert "total_loss" in result["learners"]["default_policy"]
    for own in (evaluation, result["evaluation"]):
        assert own[ENV_RUNNER_RESULTS]["num_env_steps_sampled"] == own["timesteps_this_iter"] == 10
    assert json.loads(json.dumps(result))["config"]["hidden_units"] == [8]


def test_the_env_is_a_vector_of_its_copies():
    class Drawn(Counter):
        def render(self):
            return self.t

    seen = []

    def look(env):
        assert isinstance(env.unwrapped, gym.vector.VectorEnv)
        env.set_attr("length", 3)
        seen.append((env.render(), env.unwrapped.envs[0].render(), env.get_attr("length")))

    for env in (Drawn, gym.vector.SyncVectorEnv([Drawn] * 2)):
        seen.clear()
        fit(small_ppo(), env, {"on_episode_step": look}, num_envs=2)
        assert seen[0] == ((1, 1), 1, (3, 3))


def test_a_curriculum_reaches_training_and_validation_apart():
    def lengthen(length):
        return lambda runner: (
            runner.config.environment(env_config={"length": length}),
            runner.make_env(),
        )

    with running(small_ppo(), validation_episodes=2) as algorithm:
        old = algorithm.env_runner.env
        algorithm.env_runner_group.foreach_env_runner(func=lengthen(2), local_env_runner=True)
        assert algorithm.env_runner_group.foreach_env_runner(id, local_env_runner=False) == []
        result = algorithm.train()
        assert (result["episode_len_mean"], result["evaluation"]["episode_len_mean"]) == (2, 5)
        algorithm.eval_env_runner_group.foreach_env_runner(lengthen(7))
        assert algorithm.evaluation_workers.foreach_env(lambda env: env.length) == [[7, 7]]
        assert algorithm.evaluate()["episode_len_mean"] == 7 and old.closed
    with running(small_ppo()) as algorithm:
        assert algorithm.evaluation_workers is None


def test_make_env_is_refused_where_it_cannot_work():
    with pytest.raises(RuntimeError, match="inside an episode"):
        fit(small_ppo(), Counter, {"on_episode_end": lambda env_runner: env_runner.make_env()})
    with pytest.raises(ValueError, match="an env that is made"):
        fit(small_ppo(), Counter(), {"on_sample_end": lambda env_runner: env_runner.make_env()})


def test_weights_by_id():
    with running(team(), Lifetimes) as algorithm:
        algorithm.train()
        algorithm.set_weights({"b": algorithm.get_weights(["a"])["a"]})
        first, second = (algorithm.get_module(key).policy_network for key in "ab")
        assert same_weights(first, second) and algorithm.training_iteration == 1
        assert algorithm.get_module("c") is None and set(algorithm.env_runner.module) == {"a", "b"}


@pytest.mark.parametrize("stack", ["modules", "policies"])
def test_a_snapshot_shares_nothing_with_its_model(stack):
    encoder = keras.Sequential([keras.Input((1,)), keras.layers.Dense(3)])
    policies = {"a": small_ppo(), "b": small_ppo(encoder=encoder, lr=0.1)}
    with running(rl.MultiAgentPolicy(policies, policies_to_train=["b"]), Lifetimes) as algorithm:
        main, mapping = algorithm.get_policy("b"), {"a": "old", "b": "b"}
        if stack == "modules":
            spec = RLModuleSpec.from_module(main)
            algorithm.add_module("old", spec, new_agent_to_module_mapping_fn=mapping)
            algorithm.set_state(
                {"learner_group": {"learner": {"rl_module": {"old": main.get_state()}}}}
            )
        else:
            options = {"config": main.config, "policy_state": main.get_state(), **SPACES}
            algorithm.add_policy("old", type(main), policy_mapping_fn=mapping, **options)
        before = main.get_weights()
        assert "old" in algorithm.train()["policy_reward_mean"]
        assert same_weights(algorithm.get_policy("old"), before) and not same_weights(main, before)


def test_an_episode_of_one_agent():
    seen = []
    hooks = {
        "on_episode_step": lambda episode: episode.add_temporary_timestep_data("t", episode.t),
        "on_episode_end": lambda episode: seen.append(episode),
    }
    fit(small_ppo(), Counter, hooks)
    episode = seen[-1]
    assert episode.get_temporary_timestep_data("t") == [1, 2, 3, 4, 5]
    assert episode.rewards == [1.0] * episode.env_steps() and len(episode.observations) == 6
    assert episode.last_truncated_for() and not episode.last_terminated_for()
    assert episode.module_for() == "default_policy"


def test_an_episode_of_several_agents():
    seen = []
    env = Lifetimes({"a": (0, 4, 1), "b": (0, 2, 1)})
    fit(team(), env, {"on_episode_end": lambda episode: seen.append(episode)})
    episode = seen[-1]
    parts = {
        a: (len(e), e.get_return(), e.module_id, e.rewards)
        for a, e in episode.agent_episodes.items()
    }
    assert parts == {"a": (4, 4, "a", [1] * 4), "b": (2, 2, "b", [1] * 2)}
    assert (episode.agent_steps(), episode.agent_ids) == (6, {"a", "b"})
    assert episode.get_terminateds() == {"a": True, "b": True, "__all__": True}


@pytest.mark.parametrize("length", [1, 2, 5])
def test_a_single_step_input_dict_gives_the_value_that_bootstraps(length):
    views = {"frames": rl.ViewRequirement("obs", "-3:0"), "last": rl.ViewRequirement("actions", -1)}
    policy = small_ppo(view_requirements=views, use_lstm=True, rollout_fragment_length=length)
    pairs = []

    def compare(postprocessed_batch):
        batch, needs = postprocessed_batch, policy.model.view_requirements
        for index, column in (("last", "values_bootstrapped"), (-1, "vf_preds")):
            inputs = batch.get_single_step_input_dict(needs, index=index)
            pairs.append((policy._value(**inputs), batch[column][-1]))

    sample(policy, AnySpaces, rounds=7, callbacks={"on_postprocess_trajectory": compare})
    np.testing.assert_allclose(*zip(*pairs, strict=True), atol=1e-5)


def test_small_questions_to_a_batch():
    batch = sample(small_dqn(rollout_fragment_length=7), Counter)
    assert [part.is_terminated_or_truncated() for part in batch.timeslices(5)] == [True, False]
    assert batch[:5].is_single_trajectory() and not batch.is_single_trajectory()
    assert rl.SampleBatch(x=np.zeros(3)).size_bytes() == 24


def test_percentiles_throughput_and_arrays():
    def log(metrics_logger, episode):
        for value in range(101):
            metrics_logger.log_value("p", value, reduce=None, window=101, percentiles=[50, 95])
        metrics_logger.log_value("n", episode.length, reduce="sum", with_throughput=True)
        metrics_logger.log_value("map", np.eye(2), reduce=None, window=3)

    results = []
    hooks = {"on_episode_end": log, "on_train_result": lambda result: results.append(result)}
    logs = fit(small_ppo(), Counter, hooks, epochs=2).history
    runners = results[-1][ENV_RUNNER_RESULTS]
    assert runners["p"] == {50: 50, 95: 95} and logs["p/95"] == [95, 95]
    assert np.shape(runners["map"]) == (3, 2, 2) and runners["n"] == 20
    assert 0 < runners["n_throughput"] <= results[-1]["steps_per_second"]
    with pytest.raises(ValueError, match="with_throughput"):
        rl.MetricsLogger().log_value("x", 1, reduce="mean", with_throughput=True)


def test_percentiles_resume(tmp_path):
    def log(metrics_logger, algorithm):
        metrics_logger.log_value("p", algorithm.iteration, window=5, percentiles=[0, 100])

    for epochs in (2, 3):
        logs = fit(
            small_ppo(),
            Counter,
            {"on_train_result": log},
            rl.callbacks.Checkpoint(tmp_path),
            epochs=epochs,
        )
    assert (logs.history["p/0"][-1], logs.history["p/100"][-1]) == (1, 3)


def test_a_name_without_a_meaning_here_says_what_to_use():
    with running(small_ppo()) as algorithm:
        cases = [
            (algorithm, "_counters", "on the callback"),
            (rl.Episode(0), "batch_builder", "on_postprocess_trajectory"),
            (algorithm.env_runner, "filters", "Normalisers"),
            (algorithm.workers, "foreach_worker_async", "foreach_env_runner"),
            (algorithm.metrics, "set_value", "item"),
            (algorithm, "nonsense", "no attribute"),
        ]
        for owner, name, advice in cases:
            with pytest.raises(AttributeError, match=advice):
                getattr(owner, name)
