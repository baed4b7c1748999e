"""Runs every example at a small size."""

import importlib
import inspect

import pytest

from tests.support import ROOT

# By example: arguments besides the common small ones, and a check of what it returns.
EXAMPLES = {
    "quickstart": ({}, lambda steps: steps >= 8),
    "custom_metrics": ({}, lambda angle: 0 < angle < 0.21),
    "custom_metrics_dict": ({}, lambda batches: batches == 1),
    "both_callback_kinds": ({}, lambda timestep: timestep == 2048),
    "curriculum": ({"threshold": 0}, lambda length: length == 0.35),
    "re3": ({}, lambda result: result["return"] == -200),
    "shared_policy": ({}, lambda total: -300 < total < 0),
    "self_play": ({"epochs": 2, "every": 1, "games": 20}, lambda s: s["win"] > 0 == s["illegal"]),
    "centralized_critic": ({"fragment": 10}, lambda loss: 0 < loss < 100),
    "lstm": ({}, lambda steps: steps >= 8),
    "frame_stacking": ({}, lambda steps: steps >= 8),
    "custom_algorithm": ({"steps_per_epoch": 10_000}, lambda steps: steps > 50),
    "own_loop": ({"rounds": 2, "steps_per_round": 128}, lambda steps: steps >= 8),
    "resume": ({"steps_per_epoch": 8}, lambda timestep: timestep == 8),
    "export_and_serve": ({}, lambda difference: difference < 1e-5),
    "record_clone_finetune": ({"episodes": 2}, lambda scores: min(scores.values()) >= 8),
    "tuning": ({"trials": 2}, lambda score: -500 <= score < 0),
}


def test_every_example_is_listed():
    assert {path.stem for path in (ROOT / "examples").glob("[a-z]*.py")} == set(EXAMPLES)


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path):
    main = importlib.import_module(f"examples.{name}").main
    small = {"epochs": 1, "steps_per_epoch": 1, "folder": tmp_path}
    small = {
        key: value for key, value in small.items() if key in inspect.signature(main).parameters
    }
    own, is_right = EXAMPLES[name]
    assert is_right(result := main(**small | own)), result
