"""The LSTM states that recorded rows lack, from the policy as it is now."""

import numpy as np

from kerasrl_cb.data.sample_batch import SampleBatch, numbered_runs
from kerasrl_cb.training.protocols import TrainedPolicy
from kerasrl_cb.utils.trees import tree_rows


def _in_episodes(rows: SampleBatch) -> SampleBatch:
    if {"eps_id", "t"} <= rows.keys():
        agents = rows.get("agent_index", rows["t"] * 0)
        by_step = np.lexsort((rows["t"], agents, rows["eps_id"]))
        keys = np.stack([rows["eps_id"], agents, rows["t"]], axis=1)[by_step]
        # Two runs of a seeded script repeat their ids, and sorting would mix their episodes.
        has_repeats = (keys[1:] == keys[:-1]).all(axis=1).any()
        return rows if has_repeats else rows.select(by_step)
    if not {"eps_id", "dones", "terminateds"} & rows.keys():
        raise ValueError(
            "With `use_lstm`, the data must say where episodes end: by `eps_id`, `dones` or "
            "`terminateds`, with each episode's rows in order."
        )
    ids, times = numbered_runs(rows.trajectory_ends())
    return SampleBatch({"eps_id": ids, "t": times} | rows)


def with_states(policy: TrainedPolicy, rows: SampleBatch) -> SampleBatch:
    """The rows by episode, each with the state that playing its episode so far gives."""
    rows = _in_episodes(rows)
    names = policy.builder.example_columns().keys() & rows.keys()
    inputs = {name: rows[name] for name in names}
    ends = rows.trajectory_ends()
    states = [np.zeros((rows.count, *x.shape), np.float32) for x in policy.builder.initial_memory()]
    inputs |= {f"state_in_{i}": state for i, state in enumerate(states)}
    # All episodes step side by side.
    at = np.flatnonzero(np.append(True, ends[:-1]))
    while len(at := at[~ends[at]]):
        outputs = policy.action_runner.act_now(tree_rows(inputs, at))
        at = at + 1
        for i, state in enumerate(states):
            state[at] = outputs[f"state_out_{i}"]
    return SampleBatch.from_arrays({**rows, **inputs})
