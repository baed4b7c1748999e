"""Recorded data, checked against a policy and put in its terms."""

import re
from collections.abc import Callable

import numpy as np

from kerasrl_cb.data.offline import RecordedData
from kerasrl_cb.data.sample_batch import DEFAULT_POLICY_ID, SampleBatch
from kerasrl_cb.data.table import Table
from kerasrl_cb.envs.base import reward_array
from kerasrl_cb.spaces.layout import Leaf
from kerasrl_cb.spaces.masks import flat_mask
from kerasrl_cb.training.protocols import TrainedModel, TrainedPolicy
from kerasrl_cb.training.recorded_masks import check_actions_are_allowed, next_masks
from kerasrl_cb.training.recorded_memory import with_states
from kerasrl_cb.utils.trees import Tree, tree_map

# These describe the policy that was recorded, and not the env.
_OF_THE_RECORDED_POLICY = re.compile(
    r"state_(in|out)_\d+|seq_lens|vf_preds|values_bootstrapped|value_targets|advantages"
    r"|action_dist_inputs"
)


def lone_policy(model: TrainedModel) -> TrainedPolicy:
    if model.roster.maps_agents:
        raise ValueError("Recorded data is for one policy: use `get_policy(id)` to pick it.")
    return model.roster.policies[DEFAULT_POLICY_ID]


def open_data(policy: TrainedPolicy, data: object, *, needs_networks: bool = True) -> RecordedData:
    """Also builds the policy from the data, if need be."""
    if needs_networks and not policy.learner.can_learn:
        raise ValueError("Recorded data needs a policy that has networks, such as `rl.BC`.")
    builder = policy.builder
    recorded = RecordedData(data, builder.spaces)
    if recorded.spaces:
        # A table shows only the actions that were taken, and an env may have more.
        policy.run_state.spaces_are_guessed |= isinstance(data, Table) and builder.spaces[1] is None
        builder.adapt_to(recorded.spaces[0], recorded.spaces[1], "The recorded data")
    elif not policy.built:
        pairs = zip(builder.spaces, recorded.infer_spaces(), strict=True)
        observed, acted = (seen if own is None else own for own, seen in pairs)
        builder.adapt_to(observed, acted, "The data")
        policy.run_state.spaces_are_guessed = True
    return recorded


def _unclipped(leaf: Leaf, action: np.ndarray, sampled: np.ndarray) -> np.ndarray:
    if not leaf.is_box:
        return action
    was_clipped = np.isclose(np.clip(sampled, -1, 1), action, atol=1e-4)
    return np.where(was_clipped, sampled, action).astype(np.float32)


def _flags(values: np.ndarray) -> np.ndarray:
    if values.size != len(values):
        raise ValueError(f"a row has shape {values.shape[1:]}, and not one value")
    values = values.reshape(-1)
    if values.dtype != bool and (is_odd := (values != 0) & (values != 1)).any():
        raise ValueError(f"{values[is_odd].tolist()[0]!r} is neither true nor false")
    return values.astype(bool, copy=False)


def in_policy_terms(
    policy: TrainedPolicy, rows: SampleBatch, *, keeps_samples: bool = False
) -> SampleBatch:
    """Checks recorded rows, and turns the env's actions into the distribution's.

    A critic of actions learns from what the env received. With `keeps_samples`, its rows also have
    `unclipped_actions`, to which `action_logp` belongs.
    """
    from_transitions = policy.learner.experience.learns_from_transitions
    dropped = set(filter(_OF_THE_RECORDED_POLICY.fullmatch, rows))
    # Rows that were not sampled by this package may bring such columns for a user's own loss.
    if not (from_transitions or policy.learner.clones_recorded_data or "env_actions" in rows):
        dropped = set()
    batch = SampleBatch.from_arrays({name: c for name, c in rows.items() if name not in dropped})
    if "env_actions" in batch:
        batch["sampled_actions"], batch["actions"] = batch["actions"], batch["env_actions"]

    observations, actions = policy.observation_layout, policy.action_layout
    checks: dict[str, Callable[[Tree], Tree]] = {
        "obs": observations.batch,
        "new_obs": observations.batch,
        "actions": actions.batch,
    }
    checks["rewards"] = lambda rewards: reward_array(rewards).astype(np.float32)
    checks |= dict.fromkeys(("action_mask", "new_action_mask"), lambda m: flat_mask(m, actions))
    checks |= dict.fromkeys(("terminateds", "truncateds", "dones"), _flags)
    for name in checks.keys() & batch.keys():
        try:
            batch[name] = checks[name](batch[name])
        except ValueError as error:
            raise ValueError(f"In the data's column `{name}`, {error}.") from None
    for name in ("new_obs", "rewards", "terminateds") if from_transitions else ():
        try:
            batch[name] = batch[name]
        except KeyError as error:
            raise ValueError(
                f"{type(policy).__name__} learns from transitions. {error.args[0]}"
            ) from None

    batch["env_actions"], batch["actions"] = batch["actions"], actions.to_sample(batch["actions"])
    check_actions_are_allowed(batch, observations, actions)
    if from_transitions and "action_mask" in batch and "new_action_mask" not in batch:
        batch["new_action_mask"] = next_masks(batch)
    sampled = batch.pop("sampled_actions", None)
    if sampled is not None and (keeps_samples or not from_transitions):
        unclipped = tree_map(_unclipped, actions.tree, batch["actions"], sampled)
        batch["unclipped_actions" if from_transitions else "actions"] = unclipped
    return with_states(policy, batch) if policy.builder.num_states else batch
