"""`MultiAgentBatch`: one `SampleBatch` per policy."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from kerasrl_cb.data.sample_batch import DEFAULT_POLICY_ID, SampleBatch, Seed


class MultiAgentBatch:
    """The batches of several policies from the same environment steps.

    >>> batch = MultiAgentBatch({"red": SampleBatch(t=[0, 1]), "blue": SampleBatch(t=[0])}, 2)
    >>> batch.env_steps(), batch.agent_steps()
    (2, 3)
    """

    def __init__(self, policy_batches: Mapping[str, SampleBatch], env_steps: int) -> None:
        self.policy_batches = dict(policy_batches)
        self.count = int(env_steps)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, policy_id: str) -> SampleBatch:
        return self.policy_batches[policy_id]

    def __repr__(self) -> str:
        rows = {policy_id: batch.count for policy_id, batch in self.policy_batches.items()}
        return f"MultiAgentBatch(rows={rows}, env_steps={self.count})"

    def env_steps(self) -> int:
        return self.count

    def agent_steps(self) -> int:
        return sum(batch.count for batch in self.policy_batches.values())

    def copy(self) -> "MultiAgentBatch":
        return MultiAgentBatch({k: b.copy() for k, b in self.policy_batches.items()}, self.count)

    @staticmethod
    def wrap_as_needed(
        policy_batches: Mapping[str, SampleBatch], env_steps: int
    ) -> "SampleBatch | MultiAgentBatch":
        """A bare `SampleBatch` if the default policy is the only one."""
        if list(policy_batches) == [DEFAULT_POLICY_ID]:
            return policy_batches[DEFAULT_POLICY_ID]
        return MultiAgentBatch(policy_batches, env_steps)

    @staticmethod
    def concat_samples(batches: Sequence["MultiAgentBatch"]) -> "MultiAgentBatch":
        parts: dict[str, list[SampleBatch]] = {}
        for batch in batches:
            for policy_id, part in batch.policy_batches.items():
                parts.setdefault(policy_id, []).append(part)
        joined = {policy_id: SampleBatch.concat_samples(p) for policy_id, p in parts.items()}
        return MultiAgentBatch(joined, sum(batch.count for batch in batches))

    def as_dataset(
        self,
        batch_size: int | None = None,
        shuffle: bool = False,
        seed: Seed = None,
        policy_id: str | None = None,
    ) -> tf.data.Dataset:
        """One policy's minibatches. Policies differ in columns and rows, so name one of several."""
        return self[self._only_policy(policy_id)].as_dataset(batch_size, shuffle, seed)

    def _only_policy(self, policy_id: str | None) -> str:
        if policy_id is None and len(self.policy_batches) == 1:
            return next(iter(self.policy_batches))
        if policy_id is None or policy_id not in self.policy_batches:
            raise ValueError(
                f"Pass `policy_id=` as one of the policies with rows: {list(self.policy_batches)}. "
                f"Received: {policy_id!r}"
            )
        return policy_id


def policy_batches_of(samples: SampleBatch | MultiAgentBatch) -> dict[str, SampleBatch]:
    if isinstance(samples, MultiAgentBatch):
        return samples.policy_batches
    return {DEFAULT_POLICY_ID: samples}
