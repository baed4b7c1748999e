"""Training on recorded data."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from kerasrl_cb.callbacks.binding import Hooks
from kerasrl_cb.callbacks.metrics import MetricsLogger
from kerasrl_cb.data.offline import RecordedData
from kerasrl_cb.data.sample_batch import DEFAULT_POLICY_ID, SampleBatch
from kerasrl_cb.envs.base import reward_array
from kerasrl_cb.spaces.layout import Leaf
from kerasrl_cb.spaces.masks import flat_mask
from kerasrl_cb.training.rounds import Rounds
from kerasrl_cb.utils.trees import tree_map

_ROWS_PER_ROUND = 4096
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


class DataRounds(Rounds):
    """An epoch is one pass, or `steps` rows. Off-policy learners take the rows through replay."""

    def __init__(
        self, model: Any, hooks: Hooks, metrics_logger: MetricsLogger, data: Any, steps: int | None
    ) -> None:
        super().__init__(model, hooks, metrics_logger)
        self._data, self._steps = open_data(model, data), steps
        if self._data.is_endless and steps is None:
            raise ValueError("An endless dataset needs `steps_per_epoch`, in rows.")
        self._pass: Iterator[SampleBatch] = iter(())
        self._next: SampleBatch | None = None

    @property
    def steps_per_epoch(self) -> int | None:
        return self._steps or self._data.count

    @property
    def steps_per_round(self) -> int:
        return min(_ROWS_PER_ROUND, self._steps or _ROWS_PER_ROUND)

    def is_epoch_over(self, steps: int) -> bool:
        return steps >= self._steps if self._steps else steps > 0 and self._next is None

    def _one_pass(self) -> Iterator[SampleBatch]:
        policy, generator = self.model, self.model.streams["recorded data"]
        # Replay draws at random anyway, and joins up trajectories only if they come in order.
        for rows in self._data.windows(None if policy.off_policy else generator):
            window = in_policy_terms(policy, rows)
            if "action_mask" in window:
                policy.note_info_mask()
            if (
                policy.off_policy
                and policy.config["n_step"] > 1
                and not {"eps_id", "t"} <= window.keys()
            ):
                raise ValueError("With n_step > 1, the data needs the columns `eps_id` and `t`.")
            order = (
                np.arange(window.count)
                if policy.off_policy
                else generator.permutation(window.count)
            )
            for part in np.array_split(order, -(-window.count // self.steps_per_round)):
                yield window.select(part)

    def run(self) -> int:
        started, policy = time.perf_counter(), self.model
        if self._next is None:
            self._pass = self._one_pass()
            self._next = next(self._pass)
        batch, self._next = self._next, next(self._pass, None)
        self.latest_stats = {}
        if policy.off_policy:
            policy.replay_buffer.add(batch)
            updates = -(-batch.count // policy.config["train_batch_size"])
            policy.counters["offline_steps"] += updates * policy.steps_per_update
            self.learn_from_replay(DEFAULT_POLICY_ID, policy, updates)
        else:
            self.learn(DEFAULT_POLICY_ID, policy, batch, cloning=policy.learns_from_rewards)
        self.seconds["learn_time_s"] += time.perf_counter() - started
        return batch.count
