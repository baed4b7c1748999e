"""`Hindsight`: the experience of a policy that relabels its goals."""

from typing import cast

import numpy as np
from gymnasium import spaces

from kerasrl_cb.data.hindsight_replay import ACHIEVED, DESIRED, GoalJudge, HindsightReplay
from kerasrl_cb.data.replay import ReplayBuffer
from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.learning.experience import Learn
from kerasrl_cb.learning.replayed import Replayed
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils.archive import Json

# Of the rarer rewards: how many must be compared for a verdict, and how many are enough.
_FEW_REWARDS, _ENOUGH_REWARDS = 3, 20


class _RewardAudit:
    """Checks that the env pays what `compute_reward` says, but for a goal moved now and then."""

    def __init__(self, judge: GoalJudge) -> None:
        self._judge = judge
        self._usual: float | None = None
        self._agreements: list[bool] = []

    def compare(self, rows: SampleBatch) -> None:
        """The first round, and then other rewards than its median: a sparse one comes late."""
        if self._usual is None:
            self._usual = np.sort(rows["rewards"])[rows.count // 2]
            self._check(rows, [], 1)
        if (
            len(self._agreements) < _ENOUGH_REWARDS
            and (rare := rows["rewards"] != self._usual).any()
        ):
            self._check(rows.select(rare), self._agreements, _FEW_REWARDS)

    def _check(self, rows: SampleBatch, agreements: list[bool], least: int) -> None:
        paid, goals = rows["rewards"], (rows["new_obs"][ACHIEVED], rows["obs"][DESIRED])
        computed = self._judge.rewards(*goals, rows["infos"])
        agrees = np.isclose(computed, paid, rtol=1e-3, atol=1e-5)
        agreements += agrees.tolist()
        if len(agreements) >= least and np.mean(agreements) < 0.5 and not agrees.all():
            row = agrees.argmin()
            raise ValueError(
                f"`compute_reward` gives {computed[row]:g} for a step that paid {paid[row]:g}, so "
                "`hindsight` would mix two kinds of reward. A wrapper that changes rewards or "
                "goals needs a `compute_reward` of its own."
            )


class Hindsight(Replayed):
    needs_goal_methods = True
    _judge: GoalJudge | None = None
    _audit: _RewardAudit | None = None

    def _new_buffer(self, settings: Json) -> ReplayBuffer:
        buffer = HindsightReplay(**self._buffer_options(settings))
        if self._judge:
            buffer.judge = self._judge
        return buffer

    def take_goal_methods(self, judge: GoalJudge) -> None:
        self._judge = cast(HindsightReplay, self.buffer).judge = judge
        self._audit = _RewardAudit(judge)

    def check_fits(self, observations: Layout) -> None:
        config, space = self._policy.config, cast(spaces.Dict, observations.space)
        if config.get("use_lstm"):
            raise ValueError(
                "`hindsight` does not go with `use_lstm`, whose states saw the real goal."
            )
        for name, view in config["view_requirements"].items():
            if view.feeds_network and view.data_col != "actions":
                raise ValueError(
                    f"`hindsight` does not go with the view `{name}` of the real goal's past."
                )
        for key in (ACHIEVED, DESIRED):
            if not (isinstance(space, spaces.Dict) and key in space.spaces):
                raise ValueError(f"`hindsight` needs a Dict observation with `{key}`, not {space}.")
        if not Layout(space[ACHIEVED], "observation").fits(Layout(space[DESIRED], "observation")):
            raise ValueError(
                f"`hindsight` needs `{ACHIEVED}` and `{DESIRED}` to be of one kind and shape."
            )
        super().check_fits(observations)

    def learn_from_env(self, rows: SampleBatch, env_steps: int, length: int, learn: Learn) -> None:
        if self._audit:
            self._audit.compare(rows)
        super().learn_from_env(rows, env_steps, length, learn)

    def learn_from_data(self, rows: SampleBatch, learn: Learn) -> None:
        raise ValueError("`hindsight` needs an env's `compute_reward`, which recorded data lacks.")
