"""Masks and end flags in hand-made data."""

import numpy as np
import pytest
from gymnasium import spaces

import kerasrl_cb as rl
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.spaces.masks import first_forbidden, flat_mask
from tests.support import TrainBatches

TIMES = np.arange(30) % 3
# Step t allows only action t.
ROWS = {
    "obs": np.float32(TIMES)[:, None],
    "new_obs": np.float32(TIMES + 1)[:, None],
    "actions": TIMES,
    "action_mask": np.eye(3)[TIMES],
    "rewards": np.ones(30),
    "terminateds": TIMES == 2,
}


def learned_from(rows):
    policy, seen = rl.DQN(hidden_units=[4], seed=0), TrainBatches()
    policy.compile(jit_compile=False)
    policy.fit(rows, callbacks=seen.callback, verbose=0)
    return seen.joined()


@pytest.mark.parametrize("ends", [TIMES == 2, np.float64(TIMES == 2)[:, None]])
def test_the_next_steps_mask_comes_from_the_next_row(ends):
    batch = learned_from(ROWS | {"terminateds": ends})
    assert batch["terminateds"].tolist() == (batch["actions"] == 2).tolist()
    going_on = batch.select(~batch["terminateds"])
    np.testing.assert_array_equal(going_on["new_action_mask"], np.eye(3)[going_on["actions"] + 1])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({name: column[::-1] for name, column in ROWS.items()}, "Add the column `new_action_mask`"),
        (ROWS | {"action_mask": np.eye(3)[np.minimum(TIMES, 1)]}, "row 2 forbids the action"),
        (ROWS | {"terminateds": np.where(TIMES == 2, 1, np.nan)}, "`terminateds`, nan is neither"),
        (ROWS | {"truncateds": np.full(30, "False")}, "`truncateds`, 'False' is neither"),
    ],
)
def test_what_would_give_wrong_targets_is_refused(rows, message):
    with pytest.raises(ValueError, match=message):
        learned_from(rows)


def test_forbidden_parts_of_a_nested_action_are_found():
    parts = {"z": spaces.MultiDiscrete([2, 3]), "bit": spaces.MultiBinary(1), "a": spaces.Box(0, 1)}
    layout = Layout(spaces.Dict(list(parts.items())), "action")
    mask = flat_mask({"z": [[1, 1, 0, 1, 1]], "bit": [[1]]}, layout)

    def first(z, bit):
        return first_forbidden(mask, layout, {"z": np.array([z]), "bit": np.array([[bit]])})

    assert (first([0, 1], 1), first([1, 0], 1), first([0, 1], 0)) == (None, 0, 0)
