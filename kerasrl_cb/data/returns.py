"""Returns and advantages, over any number of trajectories laid end to end."""

import numpy as np

from kerasrl_cb.data.sample_batch import SampleBatch


def discounted_sums(
    terms: np.ndarray, discount: float | np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """y[t] = terms[t] + discount[t] * y[t + 1], starting afresh at each row marked in `ends`."""
    sums, weights, reach = terms.astype(float), np.where(ends, 0.0, discount), 1
    # Each pass doubles the steps that a sum covers. A trajectory gets the same bits whether it
    # comes alone or among others, and a NaN stays within its own.
    while (goes_on := weights[:-reach] > 0).any():
        sums[:-reach] += weights[:-reach] * np.where(goes_on, sums[reach:], 0.0)
        weights[:-reach] *= weights[reach:]
        reach *= 2
    return sums


def add_advantages(batch: SampleBatch, gamma: float, lambda_: float) -> SampleBatch:
    """Generalised advantage estimation (Schulman et al., 2016).

        A[t] = r[t] + γ V[t+1] - V[t] + γ λ A[t+1]

    Where a trajectory ends, the trace stops and V[t+1] is `values_bootstrapped`, or zero if the
    episode terminated. Without `vf_preds`, V is zero.
    """
    ends, values, errors = _td_errors(batch, gamma)
    advantages = discounted_sums(errors, gamma * lambda_, ends)
    batch["advantages"] = advantages.astype(np.float32)
    batch["value_targets"] = (advantages + values).astype(np.float32)
    return batch


def _td_errors(batch: SampleBatch, gamma: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """After the trajectories' ends and the values."""
    ends = batch.trajectory_ends()
    values = batch["vf_preds"].astype(float) if "vf_preds" in batch else np.zeros(len(ends))
    next_values = np.append(values[1:], 0.0)[: len(ends)]
    next_values[ends] = batch["values_bootstrapped"][ends] if "values_bootstrapped" in batch else 0
    next_values[batch["terminateds"].astype(bool, copy=False)] = 0.0
    return ends, values, batch["rewards"] + gamma * next_values - values


def add_vtrace(batch: SampleBatch, gamma: float, lambda_: float) -> SampleBatch:
    """V-trace (Espeholt et al., 2018), with ρ = min(1, exp(`action_logp` - `behavior_logp`)).

        A[t] = ρ[t] (r[t] + γ V[t+1] - V[t] + γ λ A[t+1])

    V + A is the paper's target v, and for λ = 1, A is also its advantage. Ends are as in
    `add_advantages`, which is the case ρ = 1.
    """
    ends, values, errors = _td_errors(batch, gamma)
    ratios = np.exp(np.minimum(batch["action_logp"] - batch["behavior_logp"], 0.0, dtype=float))
    advantages = discounted_sums(ratios * errors, gamma * lambda_ * ratios, ends)
    batch["advantages"] = advantages.astype(np.float32)
    batch["value_targets"] = (advantages + values).astype(np.float32)
    return batch


def compute_advantages(
    rollout: SampleBatch,
    last_r: float,
    gamma: float = 0.9,
    lambda_: float = 1.0,
    use_gae: bool = True,
) -> SampleBatch:
    """RLlib's form of `add_advantages`: one trajectory, with the value that follows it."""
    rollout["values_bootstrapped"] = np.full(rollout.count, last_r, np.float32)
    if "terminateds" not in rollout and "dones" not in rollout:
        rollout["terminateds"] = np.zeros(rollout.count, bool)
    return add_advantages(rollout, gamma, lambda_ if use_gae else 1.0)


def standardized(values: np.ndarray) -> np.ndarray:
    values = values.astype(float)
    if len(values) > 1:
        with np.errstate(invalid="ignore"):
            mean = values.mean()
            values = (values - mean) / (values.std() + 1e-8 * abs(mean) + 1e-14)
    return values.astype(np.float32)
