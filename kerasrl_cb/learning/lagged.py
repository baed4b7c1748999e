"""`LaggedRows`: the experience of a policy whose samplers run ahead of it."""

import functools
from collections.abc import Mapping
from typing import ClassVar, cast

import numpy as np

from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.learning.experience import FreshRows, Learn
from kerasrl_cb.sampling.protocols import ActingModel
from kerasrl_cb.utils.arguments import count
from kerasrl_cb.utils.config import Setting

_TARGETS = ("advantages", "value_targets")
_REREAD = ("action_dist_inputs", "vf_preds")


class LaggedRows(FreshRows):
    """The policy rereads each row as it is now, and keeps the sampler's `behavior_logp`."""

    settings: ClassVar[Mapping[str, object]] = {
        "max_policy_lag": Setting(
            1, "Rounds by which the samplers' weights may be behind; 0 takes turns.", count
        )
    }
    added_columns = ("behavior_logp",)

    @property
    def max_lag(self) -> int:
        return self._policy.config["max_policy_lag"]

    def _reread(self, rows: SampleBatch) -> SampleBatch:
        policy = cast(ActingModel, self._policy)
        actor, names = policy.action_runner, ("action_mask", *policy.builder.example_columns())
        columns = {name: rows[name] for name in names if name in rows}
        columns["judged_actions"] = rows["actions"]
        outputs = functools.partial(actor.outputs, mode="greedy", wanted=("action_logp",))
        now = actor.compiled("reread", outputs, columns).run_live(columns)
        reread = {name: now[name] for name in _REREAD} | now["readings"]
        return SampleBatch.from_arrays({**rows, "behavior_logp": rows["action_logp"], **reread})

    def learn_from_env(self, rows: SampleBatch, env_steps: int, length: int, learn: Learn) -> None:
        compute = self._policy.compute_advantages
        unedited, corrected = compute(rows.copy(shallow=True)), compute(self._reread(rows))
        for name in _TARGETS:
            # What a hook has written there stays.
            corrected[name] = np.where(rows[name] == unedited[name], corrected[name], rows[name])
        super().learn_from_env(corrected, env_steps, length, learn)
