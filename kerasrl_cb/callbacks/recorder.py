"""`SampleRecorder`: writes what was sampled to disk."""

from pathlib import Path

from kerasrl_cb.callbacks.hooks import DefaultCallbacks
from kerasrl_cb.callbacks.protocols import PolicyView, WorkerView
from kerasrl_cb.data.multi_agent_batch import MultiAgentBatch, policy_batches_of
from kerasrl_cb.data.recordings import write_samples
from kerasrl_cb.data.sample_batch import DEFAULT_POLICY_ID, SampleBatch
from kerasrl_cb.utils.files import PathLike, as_file_name
from kerasrl_cb.utils.trees import tree_leaves

_FILE_BYTES = 16_000_000
_FRAGMENTS_PER_FILE = 2_000


class SampleRecorder(DefaultCallbacks):
    """Records the samples of `fit` or `evaluate`, but not of validation, for `load_samples`.

    Files are added beside any that are there, at each epoch's end and whenever 16 MB have built
    up. With several policies, each gets a folder named after it.
    """

    records_evaluation = True

    def __init__(self, directory: PathLike) -> None:
        super().__init__()
        self.directory = Path(directory).resolve()
        self._held: dict[str, tuple[PolicyView, list[SampleBatch]]] = {}
        self._bytes = 0

    def on_sample_end(
        self, *, worker: WorkerView, samples: SampleBatch | MultiAgentBatch, **_: object
    ) -> None:  # type: ignore[override]
        for policy_id, batch in policy_batches_of(samples).items():
            held = self._held.setdefault(policy_id, (worker.get_policy(policy_id), []))[1]
            held.append(batch.copy())
            self._bytes += max(
                sum(x.nbytes for x in tree_leaves(batch)), _FILE_BYTES // _FRAGMENTS_PER_FILE
            )
        # A remote worker sees no epoch's end, and may be killed at any time.
        if self._bytes >= _FILE_BYTES or worker.worker_index:
            self.release_resources()

    def on_train_result(self, **_: object) -> None:
        self.release_resources()

    def release_resources(self) -> None:
        held, self._held, self._bytes = self._held, {}, 0
        for policy_id, (policy, batches) in held.items():
            folder = "" if policy_id == DEFAULT_POLICY_ID else as_file_name(policy_id)
            if (batch := SampleBatch.concat_samples(batches)).count:
                layouts = policy.observation_layout, policy.action_layout
                write_samples(self.directory / folder, batch, *layouts)
