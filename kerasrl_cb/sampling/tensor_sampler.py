"""Sampling from a `TensorEnv`, a whole fragment per call unless Python must see each step."""

import numpy as np

from kerasrl_cb.callbacks.metrics import EpisodeSummary
from kerasrl_cb.data.sample_batch import DEFAULT_POLICY_ID
from kerasrl_cb.envs.tensor_batch import TensorEnvs
from kerasrl_cb.sampling.buffers import ID_COLUMNS
from kerasrl_cb.sampling.fragments import Columns
from kerasrl_cb.sampling.lockstep import LockstepSampler
from kerasrl_cb.utils.trees import Tree, tree_map, tree_rows

_EPISODE = ID_COLUMNS.index("eps_id")
# For one call in an evaluation: enough to outweigh the call, and little to play past the end.
_EVALUATION_ROWS, _MIN_EVALUATION_STEPS = 1024, 16


def _flat(rows: Tree) -> Tree:
    return tree_map(lambda x: x.reshape(len(x) * x.shape[1], *x.shape[2:]), rows)


class TensorSampler(LockstepSampler):
    """Both ways draw the same random numbers, so they give the same rows."""

    env: TensorEnvs
    _is_compiled = False

    def _prepare(self, *, keeps_rows: bool) -> None:
        self.env.take_up_changes()
        super()._prepare(keeps_rows=keeps_rows)

    def _draw_noise(self, length: int) -> np.ndarray:
        """Held before any episode's end is known, so an end cuts a hold only at the next round."""
        if self.seeded:
            return np.stack([self._actor.noise(own, length) for own in self.seeded], axis=1)
        noise = super()._draw_noise(length)
        return np.stack(list(map(self._held.hold, noise))) if self._held.share else noise

    def _add_noise(self, inputs: Columns) -> None:
        if self._noise:
            inputs["noise"] = self._noise.pop()
        else:
            super()._add_noise(inputs)

    def _play(self, length: int) -> None:
        if self.idle:
            self._start(self.idle[:])
        self._is_compiled = self._play_compiled(length)
        if not self._is_compiled:
            super()._play(length)

    def _advance(self, *, may_start: bool = True) -> int:
        if self._quotas is not None and not self._is_recorded:
            if self.idle:
                self._start(self._within_quota())
            length = max(_EVALUATION_ROWS // self.env.num_envs, _MIN_EVALUATION_STEPS)
            if self._play_compiled(length):
                self.collector.discard()
                return length
        return super()._advance(may_start=may_start)

    def _play_compiled(self, length: int) -> bool:
        if self._needs_each_step or self._clips_actions:
            return False
        env, inputs = self.env, self.buffers.inputs(None)
        assert env.position is not None
        use = {"explore": self.explore, "in_evaluation": self.worker.in_evaluation}
        fragment = self._actor.fragment(inputs, env.dynamics, env.position, length, **use)
        if fragment is None:
            return False
        noise = self._draw_noise(length), env.noise(length)
        if (result := fragment.run(env.position, inputs, *noise)) is None:
            return False
        position, observed, rows = result
        env.steps_taken += length
        env.move_to(position, observed)
        self._store(self._checked(rows))
        return True

    def _checked(self, rows: Columns) -> Columns:
        env, shape = self.env, rows["t"].shape
        for name, source in (("new_obs", "transition"), ("obs", "initial")):
            flat = env.checked_observations(_flat(rows[name]), source)
            rows[name] = tree_map(lambda x: x.reshape(*shape, *x.shape[1:]), flat)
        env.checked_rewards(rows["rewards"].ravel())
        if (blocked := self._actor.first_blocked_row({"obs": _flat(rows["obs"])})) is not None:
            raise self.blocked_agent(blocked % env.num_envs)
        return rows | {"env_actions": env.actions.cast(rows["env_actions"])}

    def _store(self, rows: Columns) -> None:
        ended, steps = rows["terminateds"] | rows["truncateds"], rows.pop("t")
        ids = self._ids(steps, ended)
        if self._actor.has_critic and self.collector.estimate_values:
            rows["values_bootstrapped"] = self._values_at_time_limits(rows)
        if self.keeps_infos:
            infos = np.fromiter(({} for _ in range(steps.size)), object)
            rows["infos"] = infos.reshape(steps.shape)
        self.collector.fill_slots(DEFAULT_POLICY_ID, ids, rows)
        returns = self.tally.add_unwatched_steps(rows["rewards"], ended)
        if self._quotas is not None:
            counted = ended & (np.cumsum(ended, axis=0) <= self._quotas)
            returns = returns[counted[ended]]
        else:
            counted = ended
        lengths = (steps[counted] + 1).tolist()
        summaries = list(map(EpisodeSummary, returns.tolist(), lengths, strict=True))
        self.count_finished(np.nonzero(counted)[1].tolist(), summaries)
        self.muted |= {index for index, quota in enumerate(self._quotas or ()) if not quota}
        self.idle = np.flatnonzero(ended[-1]).tolist()

    def _ids(self, steps: np.ndarray, ended: np.ndarray) -> np.ndarray:
        ids = np.tile(self._first_ids, (len(steps), 1, 1))
        ids[..., ID_COLUMNS.index("t")] = steps
        times, slots = np.nonzero(ended[:-1])
        if len(slots):
            self._held.start_episodes(slots)
            started = np.zeros(steps.shape, np.int64)
            started[0] = self._first_ids[:, _EPISODE]
            started[times + 1, slots] = self.draw_episode_ids(slots.tolist())
            start_times = np.maximum(np.arange(len(steps))[:, None] - steps, 0)
            ids[..., _EPISODE] = np.take_along_axis(started, start_times, axis=0)
            self._first_ids[:, _EPISODE] = ids[-1, :, _EPISODE]
        return ids

    def _values_at_time_limits(self, rows: Columns) -> np.ndarray:
        cut = rows["truncateds"] & ~rows["terminateds"]
        values = np.zeros(cut.shape, np.float32)
        if cut.any():
            inputs = {n.replace("_out_", "_in_"): rows[n] for n in rows if "state_out_" in n}
            inputs = tree_rows(inputs | {"obs": rows["new_obs"]}, cut)
            values[cut] = self._actor.act_now(inputs)["vf_preds"]
        return values

    def _estimate_values(self, policy_id: str, slots: np.ndarray) -> np.ndarray:
        if not self._is_compiled:
            return super()._estimate_values(policy_id, slots)
        # One call a round is not worth converting the model for.
        return self._actor.act_now(self.buffers.inputs(slots))["vf_preds"]
