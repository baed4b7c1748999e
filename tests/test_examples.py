"""Runs every example, for long enough that a policy which learned nothing would fail."""

import importlib
import inspect

import pytest

from tests.support import ROOT

# An untrained policy scores about 22 on CartPole, -1,200 on Pendulum and -79 on simple_spread. It
# moves MountainCar over 0.3 of its track, and wins 44% at tic-tac-toe.
SHORT = {"epochs": 2, "steps_per_epoch": 8000}
ONE_ROUND = {"epochs": 1, "steps_per_epoch": 1}
# By example: its arguments, and a check of what it returns.
EXAMPLES = {
    "quickstart": (SHORT, lambda r: r["training"] > 50 and r["exported"] > 100),
    "custom_metrics": (ONE_ROUND, lambda r: 0 < r["pole_angle_mean"] < 0.21 and r["falls"] > 50),
    "custom_metrics_dict": (
        ONE_ROUND,
        lambda r: r["callback_ok"] and r["custom_metrics"]["num_batches_min"] == 1,
    ),
    "both_callback_kinds": (SHORT, lambda steps: steps > 60),
    "curriculum": (SHORT | {"threshold": 50}, lambda length: length < 0.5),
    "re3": (SHORT | {"epochs": 3}, lambda r: r["range"] > 0.7),
    "shared_policy": ({"epochs": 3}, lambda total: total > -73),
    "self_play": (
        SHORT | {"every": 1, "games": 300, "explore": True},
        lambda s: s["win"] > 0.6 and not s["illegal"],
    ),
    "centralized_critic": (
        {"epochs": 3},
        lambda r: r["episode_return_mean"] > -73 and r["vf_explained_var"] > 0.1,
    ),
    "hindsight": ({"max_steps": 6000, "bits": 8}, lambda success: success > 0.5),
    "inventory": ({"epochs": 8}, lambda profit: profit > 120),
    "entities": ({"max_steps": 12_000}, lambda share: share > 0.8),
    "custom_distribution": ({}, lambda sums: sums == [0, 1, 2]),
    "lstm": ({"epochs": 3}, lambda r: r["training"] > 80 and r["played"] > 60),
    "frame_stacking": ({"epochs": 2}, lambda steps: steps > 100),
    "custom_algorithm": ({"epochs": 2}, lambda steps: steps > 100),
    "own_loop": ({"rounds": 4}, lambda steps: steps > 60),
    "resume": ({"epochs": 3}, lambda history: history["episode_return_mean"][-1] > 50),
    "export_and_serve": ({"epochs": 4}, lambda r: r["training"] > -900 and r["difference"] < 1e-5),
    "record_clone_finetune": (
        SHORT | {"episodes": 5, "explore": True},
        lambda r: min(r.values()) > 60,
    ),
    "tuning": (
        SHORT | {"env": "CartPole-v1", "trials": 2, "epochs": 1},
        lambda steps: steps > 100,
    ),
}


def test_every_example_is_listed():
    assert {path.stem for path in (ROOT / "examples").glob("[a-z]*.py")} == set(EXAMPLES)


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path):
    main = importlib.import_module(f"examples.{name}").main
    folder = {"folder": tmp_path} if "folder" in inspect.signature(main).parameters else {}
    arguments, is_right = EXAMPLES[name]
    assert is_right(result := main(**arguments, **folder)), result
