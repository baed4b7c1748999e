"""Makes a hook's edit of the rewards reach the advantages."""

from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.sampling.protocols import ActingModel

_DERIVED = ("advantages", "value_targets")


class RewardWatch:
    """Recomputes advantages and value targets after a hook changes a batch's rewards.

    Make it before the first hook, and call `refresh` after each. A column that the hook changed
    itself is left as it is.
    """

    def __init__(self, policy: ActingModel, batch: SampleBatch) -> None:
        self._policy, self._batch = policy, batch
        self._seen = self._contents()

    def _contents(self) -> dict[str, bytes]:
        batch = self._batch
        return {name: batch[name].tobytes() for name in ("rewards", *_DERIVED) if name in batch}

    def refresh(self) -> None:
        before, self._seen = self._seen, self._contents()
        if self._seen.get("rewards") == before.get("rewards"):
            return
        self._batch.check_lengths()
        untouched = [
            name for name in _DERIVED if name in before and self._seen.get(name) == before[name]
        ]
        if untouched:
            fresh = self._policy.compute_advantages(self._batch.copy(shallow=True))
            self._batch.update({name: fresh[name] for name in untouched})
            self._seen = self._contents()
