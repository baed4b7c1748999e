"""Recorded data, checked against a policy and put in its terms."""

from typing import Any

import numpy as np

from kerasrl_cb.data.offline import RecordedData
from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.envs.base import reward_array
from kerasrl_cb.spaces.layout import Leaf
from kerasrl_cb.spaces.masks import flat_mask
from kerasrl_cb.utils.trees import tree_map

# These describe the policy that was recorded, and not the env.
_OF_THE_RECORDED_POLICY = (
    "state_",
    "seq_lens",
    "vf_preds",
    "value",
    "advantages",
    "action_dist_inputs",
)


def open_data(policy: Any, data: Any) -> RecordedData:
    """Also builds the policy from the data, if need be."""
    if policy.maps_agents:
        raise ValueError("Recorded data is for one policy: use `get_policy(id)` to pick it.")
    if not policy.can_learn or policy.config.get("use_lstm"):
        raise ValueError(
            "Recorded data needs a policy that has networks and no LSTM, whose state a recording "
            "cannot supply. Use `rl.BC`, or stack frames with a `ViewRequirement`."
        )
    given = (policy.config["observation_space"], policy.config["action_space"])
    known = (policy.observation_space, policy.action_space) if policy.built else None
    recorded = RecordedData(data, known)
    if recorded.spaces:
        policy.adapt_to(*recorded.spaces, "The recorded data")
    elif not policy.built:
        pairs = zip(given, recorded.infer_spaces(), strict=True)
        policy.adapt_to(
            *(seen if own is None else own for own, seen in pairs), "The data", guessed=True
        )
    return recorded


def _unclipped(leaf: Leaf, action: np.ndarray, sampled: np.ndarray) -> np.ndarray:
    if not leaf.is_box:
        return action
    was_clipped = np.isclose(np.clip(sampled, -1, 1), action, atol=1e-4)
    return np.where(was_clipped, sampled, action).astype(np.float32)


def in_policy_terms(policy: Any, rows: SampleBatch) -> SampleBatch:
    """Checks recorded rows, and turns the env's actions into the distribution's."""
    batch = SampleBatch.from_arrays(
        {name: c for name, c in rows.items() if not name.startswith(_OF_THE_RECORDED_POLICY)}
    )
    if "env_actions" in batch:
        batch["sampled_actions"], batch["actions"] = batch["actions"], batch["env_actions"]
    for name in ("new_obs", "rewards", "terminateds") if policy.off_policy else ():
        try:
            batch[name] = batch[name]
        except KeyError as error:
            raise ValueError(
                f"{type(policy).__name__} learns from transitions. {error.args[0]}"
            ) from None

    observations, actions = policy.observation_layout, policy.action_layout
    checks = {"obs": observations.batch, "new_obs": observations.batch, "actions": actions.batch}
    checks["rewards"] = lambda rewards: reward_array(rewards).astype(np.float32)
    checks |= dict.fromkeys(("action_mask", "new_action_mask"), lambda m: flat_mask(m, actions))
    for name in checks.keys() & batch.keys():
        try:
            batch[name] = checks[name](batch[name])
        except ValueError as error:
            raise ValueError(f"In the data's column `{name}`, {error}.") from None
    batch["env_actions"], batch["actions"] = batch["actions"], actions.to_sample(batch["actions"])
    sampled = batch.pop("sampled_actions", None)
    if sampled is not None and not policy.off_policy:
        batch["actions"] = tree_map(_unclipped, actions.tree, batch["actions"], sampled)
    return batch
