"""`summary` and `plot_model` show the real networks."""

import re

import keras
import pytest
from gymnasium import spaces

import kerasrl_cb as rl
from tests.envs_with_known_answers import SCALAR, TWO
from tests.support import SPACES, small_dqn, small_ppo


def summary_of(model):
    lines = []
    model.summary(print_fn=lines.append)
    return [re.split(r"  +", line) for line in lines]


def drawn(model):
    graph = keras.utils.model_to_dot(model, show_shapes=True)
    return [node.get_label() for node in graph.get_nodes() if node.get_label()], graph.get_edges()


def test_rows_have_shapes_and_say_what_acts():
    rows = summary_of(small_dqn(dueling=False, **SPACES))
    assert ["q.1", "Dense", "(None, 8)", "16", "yes", "acting"] in rows
    assert ["target_q.2", "Dense", "(None, 2)", "18", "no", "training only"] in rows
    # Beside the network: epsilon, and 3 statistics each of observations and of rewards.
    assert rows[-1] == ["Weights that act: 41. Weights that only train: 34."]


@pytest.mark.parametrize(
    "settings",
    [
        {"use_lstm": True},
        {"observation_space": spaces.Dict(a=spaces.Box(0, 255, (36, 36, 1), "uint8"), b=TWO)},
        {"encoder": keras.Sequential([keras.layers.Dense(3), keras.layers.BatchNormalization()])},
        {"action_space": SCALAR},
    ],
)
def test_every_weight_is_counted_once_and_every_layer_is_drawn(settings):
    policy = small_ppo(**SPACES | settings)
    rows = summary_of(policy)
    totals = re.findall(r"\d[\d,]*", rows[-1][0])
    assert sum(int(total.replace(",", "")) for total in totals) == policy.count_params()
    layers = [row for row in rows if re.match(r"(policy|critic)\.", row[0])]
    labels, edges = drawn(policy)
    assert len(edges) > len(layers) >= 4
    for name, kind, shape, *_ in layers:
        assert any(f"<b>{name}</b> ({kind})" in x and shape in x for x in labels)


def test_several_policies_whose_ids_stay_text():
    policies = {"<a/b>": small_ppo(**SPACES), "c": rl.RandomPolicy(**SPACES)}
    team = rl.MultiAgentPolicy(policies)
    assert summary_of(team)[-2:] == [["c: RandomPolicy"], ["It has no networks."]]
    assert all("&lt;a&#47;b&gt;: " in label for label in drawn(team)[0])


def test_other_models_are_drawn_as_ever():
    assert len(drawn(keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)]))[0]) == 1
    assert keras.utils.plot_model.__globals__["model_to_dot"] is keras.utils.model_to_dot


def test_an_unbuilt_policy_says_so():
    with pytest.raises(ValueError, match="not built"):
        rl.PPO().summary()
