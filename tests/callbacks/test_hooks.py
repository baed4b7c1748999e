import itertools

import keras
import numpy as np
import pytest

import kerasrl_cb as rl
from kerasrl_cb.callbacks import make_callback, make_multi_callbacks
from kerasrl_cb.callbacks.hooks import HOOK_ARGUMENTS, KERAS_HOOKS
from tests.envs_with_known_answers import Counter, Lifetimes
from tests.support import SPACES, TrainBatches, fit, same_weights, small_ppo, without_xla


def recorder(calls):
    def listener(name):
        return lambda *_, **given: calls.append((name, given))

    return {
        name: listener(name) for name in (*HOOK_ARGUMENTS, *KERAS_HOOKS) if name[:8] != "on_batch"
    }


def test_the_whole_firing_order():
    calls = []
    policy = small_ppo(rollout_fragment_length=3)
    fit(policy, lambda: Counter(2), recorder(calls), steps_per_epoch=3, validation_episodes=1)
    made = "sub_environment_created environment_created"
    begin, end = "episode_created episode_start episode_step", "episode_end"
    order = f"""
        {made} {made} create_policy algorithm_init train_begin epoch_begin train_batch_begin
        {begin} episode_step postprocess_trajectory {end} {begin} postprocess_trajectory sample_end
        learn_on_batch train_batch_end
        evaluate_start test_begin test_batch_begin {begin} episode_step {end} test_batch_end
        evaluate_end test_end train_result epoch_end train_end
    """
    assert [name for name, _ in calls] == [f"on_{name}" for name in order.split()]
    for name, given in calls:
        assert name in KERAS_HOOKS or set(HOOK_ARGUMENTS[name]) == set(given)
    ends = [given for name, given in calls if name == "on_episode_end"]
    assert [given["worker"].in_evaluation for given in ends] == [False, True]
    assert ends[0]["worker"] is ends[0]["env_runner"] and ends[0]["rl_module"] is policy


def test_every_way_to_give_a_callback_fires_in_list_order():
    fired = []

    class Rllib(rl.DefaultCallbacks):
        def __init__(self, name="class"):
            self.name = name

        def on_train_result(self, *, result, **kwargs):
            super().on_train_result(result=result, **kwargs)
            fired.append(self.name)

    class Plain:
        def on_train_result(self):
            fired.append("plain")

    class Keras(keras.callbacks.Callback):
        def on_train_result(self, trainer):
            fired.append("keras" if trainer.get_policy() is self.model else None)

    nested = rl.MultiCallbacks([Rllib("nested"), make_multi_callbacks([lambda: Rllib("deeper")])])
    functions = [lambda result: fired.append("named"), lambda info: fired.append(sorted(info))]
    legacy = rl.DefaultCallbacks({"on_train_result": lambda info: fired.append("legacy")})
    given = [Rllib("instance"), Rllib, lambda: Rllib("factory"), Plain(), Keras(), nested]
    fit(small_ppo(), Counter, *given, {"on_train_result": functions}, legacy)
    expected = ["instance", "class", "factory", "plain", "keras", "nested", "deeper", "named"]
    assert fired == [*expected, ["result", "trainer"], "legacy"]

    fired.clear()
    assert nested.IS_CALLBACK_CONTAINER and nested() is not nested
    make_callback(
        "on_train_result", nested(), lambda result: fired.append(result), kwargs={"result": 1}
    )
    assert fired == ["nested", "deeper", 1]


def test_info_dicts():
    infos = {}
    names = [
        "on_episode_start",
        "on_episode_step",
        "on_episode_end",
        "on_postprocess_traj",
        "on_sample_end",
    ]
    policy = small_ppo()
    fit(
        policy,
        Counter,
        {name: lambda info, name=name: infos.update({name: info}) for name in names},
    )
    assert [" ".join(sorted(infos[name])) for name in names] == [
        "env episode policy",
        "env episode",
        "env episode policy",
        "agent_id all_pre_batches episode post_batch pre_batch",
        "samples worker",
    ]
    owner, batch = infos["on_postprocess_traj"]["pre_batch"]
    assert owner is policy and "advantages" not in batch


class Old:
    def on_trainer_init(self):
        pass


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        ({"on_episode_ned": print}, "on_episode_end"),
        (Old, "on_algorithm_init"),
        ({"on_episode_end": lambda episod, worker: None}, "`episod`.*`episode`"),
        ({"on_episode_end": 3}, "must be a function"),
        (lambda episode: None, "not a callback"),
    ],
)
def test_a_mistake_is_an_error_before_training(callback, message):
    policy = small_ppo()
    with pytest.raises((TypeError, ValueError), match=message):
        fit(policy, Counter, callback)
    assert policy.timestep == 0


def test_a_near_miss_is_a_warning():
    class Typo(rl.DefaultCallbacks):
        def on_episode_ends(self):
            pass

    with pytest.warns(UserWarning, match="Did you mean `on_episode_end`"):
        fit(rl.RandomPolicy(), Counter, Typo)


def test_episodes_longer_than_fragments_end_once_with_the_env_still_there():
    ends = []

    def on_end(episode, base_env, env_index):
        ends.append((episode.length, base_env.get_sub_environments()[env_index].t))

    fit(
        small_ppo(),
        lambda: Counter(25),
        {"on_episode_end": on_end},
        steps_per_epoch=100,
        num_envs=2,
    )
    assert ends == [(25, 25)] * 4


def test_what_an_episode_tells():
    lengths, ended = [], []
    callbacks = {
        "on_episode_start": lambda episode: lengths.append(
            (len(episode), episode.last_action_for())
        )
    }
    fit(
        small_ppo(use_lstm=True),
        lambda: Counter(3),
        callbacks,
        {"on_episode_end": lambda episode: ended.append(episode)},
    )
    episode = ended[0]
    assert lengths[0] == (0, 0)
    assert np.ravel(episode.get_observations()).tolist() == [0, 1, 2, 3]
    assert episode.get_infos([0, -1]) == [{"t": 0}, episode.last_info_for()]
    assert episode.get_actions(slice(-2, None)) == [
        episode.prev_action_for(),
        episode.last_action_for(),
    ]
    assert episode.get_rewards(-1) == episode.last_reward_for() == 1
    assert episode.agent_rewards == {("agent0", "default_policy"): episode.get_return()}
    assert (episode.is_done, episode.is_truncated, episode.is_terminated) == (True, True, False)
    assert episode.last_done_for() and episode.custom_data is episode.user_data
    assert episode.rnn_state_for()[0].any() and "vf_preds" in episode.last_extra_action_outs_for()


class ReportsInputs(rl.PPO):
    def compute_loss(self, batch):
        loss, stats = super().compute_loss(batch)
        return loss, stats | batch.means(
            paid=batch["rewards"], target=batch["value_targets"], extra=batch["extra"]
        )


@pytest.mark.parametrize(
    ("hook", "argument"),
    [
        ("on_postprocess_trajectory", "postprocessed_batch"),
        ("on_sample_end", "samples"),
        ("on_learn_on_batch", "train_batch"),
    ],
)
def test_edits_reach_the_loss_and_advantages_follow_rewards(hook, argument):
    def edit(**given):
        given[argument]["rewards"][:] = 0
        given[argument]["extra"] = np.full(given[argument].count, 7.0)

    policy = small_ppo(ReportsInputs, use_gae=False)
    logs = fit(policy, lambda: Counter(terminates=True), {hook: edit}).history
    assert [logs[key][0] for key in ("paid", "target", "extra")] == pytest.approx(
        [0, 0, 7], abs=1e-5
    )
    assert logs["episode_return_mean"] == [5]


def test_a_hooks_own_advantages_stand():
    def edit(samples):
        samples["rewards"], samples["advantages"] = samples["rewards"] * 2, np.ones(samples.count)

    seen = TrainBatches()
    fit(small_ppo(), Counter, {"on_sample_end": edit}, seen.callback)
    assert (seen.joined()["advantages"] == 1).all()


def test_edits_pass_through_replay():
    def edit(postprocessed_batch):
        postprocessed_batch["twice"] = 2 * postprocessed_batch["obs"]

    seen = TrainBatches()
    policy = without_xla(rl.DQN(learning_starts=8, hidden_units=[4]))
    fit(policy, Counter, {"on_postprocess_trajectory": edit}, seen.callback)
    np.testing.assert_array_equal(seen.joined()["twice"], 2 * seen.joined()["obs"])


@pytest.mark.parametrize("kind", ["lone", "memory", "agents"])
def test_watching_and_validating_change_nothing(kind):
    def run(*callbacks, **options):
        policy = small_ppo(minibatch_size=8, use_lstm=kind == "memory", max_seq_len=4)
        env, config = "CartPole-v1", {"max_episode_steps": 13}
        model = policy
        if kind == "agents":
            model = rl.MultiAgentPolicy(
                {"a": policy, "b": rl.RandomPolicy(rollout_fragment_length=1)}
            )
            env, config = Lifetimes, {"agents": {"a": (1, 7, 2), "b": (0, 5, 1)}}
        fit(
            model,
            env,
            *callbacks,
            epochs=2,
            steps_per_epoch=60,
            num_envs=3,
            env_config=config,
            **options,
        )
        return policy

    def ask(policy):
        policy.compute_single_action(policy.observation_space.sample())

    assert same_weights(run(), run(recorder([]), {"on_learn_on_batch": ask}, validation_episodes=2))


def test_an_error_in_a_hook_keeps_its_traceback_and_names_the_callback(tmp_path):
    class Faulty(rl.DefaultCallbacks):
        def on_sample_end(self):
            raise KeyError("oops")

    logger, policy = keras.callbacks.CSVLogger(tmp_path / "log.csv"), small_ppo()
    with pytest.raises(KeyError, match="on_sample_end.*Faulty") as raised:
        fit(policy, Counter, logger, Faulty)
    assert raised.traceback[-1].name == "on_sample_end"
    assert logger.csv_file.closed
    assert fit(policy, Counter).history["timesteps_total"] == [20]


def test_any_hook_may_stop_training():
    class Stop(rl.DefaultCallbacks):
        def on_episode_end(self):
            self.model.stop_training = True

    assert fit(small_ppo(), Counter, Stop, epochs=5).history["timesteps_total"] == [10]


def test_a_callbacks_own_model_and_params_are_left_alone():
    class Own(rl.DefaultCallbacks):
        def __init__(self):
            self.model, self.params = "mine", {"also": "mine"}

    callback = Own()
    fit(rl.RandomPolicy(**SPACES), Counter, callback)
    assert (callback.model, callback.params) == ("mine", {"also": "mine"})


def test_metrics_reach_the_result_and_the_logs():
    numbers, results = itertools.cycle([1, np.nan, np.float32(5), np.array([3])]), []

    def on_end(episode, metrics_logger):
        episode.custom_metrics["x"] = next(numbers)
        episode.hist_data["angles"], episode.media["note"] = [1, 2], "hello"
        metrics_logger.log_value(("a", "count"), 1, reduce="sum")
        metrics_logger.log_value("ever", 1, reduce="lifetime_sum")

    def on_result(result, metrics_logger):
        metrics_logger.log_value(
            "late", metrics_logger.peek(("env_runners", "ever")), reduce="item"
        )
        result.update(ok=True, episode_reward_max=99)
        results.append(result)

    callbacks = {"on_episode_end": on_end, "on_train_result": on_result}
    callbacks["on_learn_on_batch"] = lambda result, train_batch: result.update(
        rows=train_batch.count
    )
    logs = fit(small_ppo(), Counter, callbacks, epochs=2, validation_episodes=4).history
    expected = {
        "x_mean": 3,
        "x_min": 1,
        "x_max": 5,
        "a/count": 4,
        "ever": 8,
        "late": 8,
        "ok": 1,
        "rows": 10,
    }
    expected |= {"episode_return_max": 99, "val_x_mean": 3, "val_a/count": 4}
    assert {key: logs[key][1] for key in expected} == expected
    assert all(type(value) is float for values in logs.values() for value in values)
    result = results[1]
    assert (
        result["training_iteration"],
        result["episodes_this_iter"],
        result["episodes_total"],
    ) == (2, 4, 8)
    assert result["hist_stats"]["angles"] == [1, 2] * 8
    assert result["episode_media"] == {"note": ["hello"] * 4}
    assert (
        result["evaluation"]["episode_reward_mean"]
        == result["env_runners"]["episode_return_mean"]
        == 5
    )
    assert result["info"]["learner"]["default_policy"]["custom_metrics"] == {"rows": 10}


@pytest.mark.parametrize("value", ["3", None, [1, 2]])
def test_a_metric_that_is_not_a_number_is_named(value):
    with pytest.raises(TypeError, match="`speed`"):
        fit(
            rl.RandomPolicy(),
            Counter,
            {"on_episode_end": lambda episode: episode.custom_metrics.update(speed=value)},
        )
    with pytest.raises(TypeError, match="`speed`"):
        rl.MetricsLogger().log_value("speed", value)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"reduce": "mean"}, 4),
        ({"window": 2}, 5.5),
        ({"ema_coeff": 0.5}, 4.75),
        ({"reduce": "min"}, 1),
        ({"reduce": "max", "window": 1}, 7),
        ({"reduce": "sum"}, 12),
        ({"reduce": "item"}, 7),
        ({"reduce": "item_series"}, [1, 4, 7]),
    ],
)
def test_reductions(options, expected):
    logger = rl.MetricsLogger()
    for value in (1, 4, 7):
        logger.log_dict({"inner": {"x": value}}, key="outer", **options)
    assert logger.peek(("outer", "inner", "x")) == expected


def test_annotations_may_name_what_only_type_checkers_import():
    seen = []

    class Typed(rl.PPO):
        def __init__(self, note: Unimported = None, **settings):  # noqa: F821
            super().__init__(**settings)

    def on_end(episode: Unimported):  # noqa: F821
        seen.append(episode.length)

    def make(config: Unimported):  # noqa: F821
        return Counter()

    def seat(agent_id: Unimported):  # noqa: F821
        return "only"

    model = rl.MultiAgentPolicy({"only": small_ppo(Typed)}, policy_mapping_fn=seat)
    fit(model, make, {"on_episode_end": on_end})
    assert seen == [5] * 4
