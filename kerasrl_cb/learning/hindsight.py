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


class Hindsight(Replayed):
    needs_goal_methods = True
    _judge: GoalJudge | None = None
    _has_compared = False

    def _new_buffer(self, settings: Json) -> ReplayBuffer:
        buffer = HindsightReplay(**self._buffer_options(settings))
        if self._judge:
            buffer.judge = self._judge
        return buffer

    def take_goal_methods(self, judge: GoalJudge) -> None:
        self._judge = cast(HindsightReplay, self.buffer).judge = judge
        self._has_compared = False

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
        if self._judge and not self._has_compared:
            self._has_compared = True
            goals = rows["new_obs"][ACHIEVED], rows["obs"][DESIRED]
            computed = self._judge.rewards(*goals, rows["infos"])
            if np.isclose(computed, rows["rewards"], rtol=1e-3, atol=1e-5).mean() < 0.5:
                raise ValueError(
                    f"`compute_reward` gives {computed[0]:g} for a step that paid "
                    f"{rows['rewards'][0]:g}, so `hindsight` would mix two kinds of reward. A "
                    "wrapper that changes rewards or goals needs a `compute_reward` of its own."
                )
        super().learn_from_env(rows, env_steps, length, learn)

    def learn_from_data(self, rows: SampleBatch, learn: Learn) -> None:
        raise ValueError("`hindsight` needs an env's `compute_reward`, which recorded data lacks.")
