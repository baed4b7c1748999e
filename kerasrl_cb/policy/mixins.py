"""Parts of algorithms, listed before `Policy` among a class's bases.

Each keeps its state in a weight. Compiled code reads the weight, so a change never retraces, and
it is saved with the model.
"""

import math
import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING

import keras
import numpy as np
import tensorflow as tf

from kerasrl_cb.compute.private_tensorflow import read_scalar, write_variable
from kerasrl_cb.compute.tracing import trace
from kerasrl_cb.data.returns import add_advantages, add_vtrace
from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.learning.coefficients import Coefficient, rate_holders, shortest_decimal
from kerasrl_cb.learning.gradients import compute_gradients
from kerasrl_cb.learning.protocols import Stats
from kerasrl_cb.learning.schedules import PiecewiseSchedule, check_points
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.networks.network import Network
from kerasrl_cb.policy.settings import CRITIC_SETTINGS
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.arguments import boolean, fraction, non_negative, optional, positive
from kerasrl_cb.utils.config import Setting
from kerasrl_cb.utils.trees import Tree, tree_length, tree_map, tree_rows

__all__ = [
    "EntropyCoeffSchedule",
    "KLCoeffMixin",
    "LearningRateSchedule",
    "TargetNetworkMixin",
    "ValueNetworkMixin",
    "compute_gradients",
]

# Within this range the KL coefficient stays finite, and can come back in a few dozen rounds.
_KL_COEFF_RANGE = (1e-6, 1e4)
# The settings that give a critic its own network, with the values that do not.
_OWN_CRITIC = {name: own.default for name, own in CRITIC_SETTINGS.items()} | {
    "centralized_critic": False
}


if TYPE_CHECKING:
    from kerasrl_cb.policy.policy import Policy as Mixin
else:
    Mixin = object


class LearningRateSchedule(Mixin):
    """Makes the optimizer's rate follow `lr_schedule`."""

    settings: Mapping[str, object] = {
        "lr_schedule": Setting(
            None, "(timestep, rate) points, in place of `lr`.", optional(check_points)
        )
    }

    @property
    def cur_lr(self) -> keras.Variable:
        """The optimizer's own rate."""
        return rate_holders(self.optimizer)[0].learning_rate

    def _rate(self) -> Coefficient:
        def course() -> float | PiecewiseSchedule:
            points = self.config["lr_schedule"]
            return PiecewiseSchedule(points) if points else self.config["lr"]

        variables = super()._rate().variables
        return Coefficient(("lr", "lr_schedule"), course, variables, lambda: self.cur_lr)


def _points_or_steps(name: str, schedule: object) -> object:
    if isinstance(schedule, numbers.Real):
        return arguments.positive_count(name, schedule)
    return check_points(name, schedule)


class EntropyCoeffSchedule(Mixin):
    """Gives the loss `self.entropy_coeff`, which follows `entropy_coeff_schedule`.

    Attributes:
        entropy_coeff: the variable that holds the weight.
    """

    settings: Mapping[str, object] = {
        "entropy_coeff": Setting(0.0, "Weight of the entropy bonus.", non_negative),
        "entropy_coeff_schedule": Setting(
            None,
            "(timestep, weight) points, or the timestep at which a linear decay reaches 0.",
            optional(_points_or_steps),
        ),
    }

    def _add_coefficients(self) -> None:
        super()._add_coefficients()

        def course() -> float | PiecewiseSchedule:
            start, points = self.config["entropy_coeff"], self.config["entropy_coeff_schedule"]
            points = [(0, start), (points, 0.0)] if isinstance(points, int) else points
            return PiecewiseSchedule(points) if points else start

        weight = self.add_scalar("entropy_coeff", 0.0)
        self.entropy_coeff = weight
        names = ("entropy_coeff", "entropy_coeff_schedule")
        self.learner.coefficients.add(
            "entropy_coeff", Coefficient(names, course, lambda: [weight], lambda: weight)
        )


class KLCoeffMixin(Mixin):
    """Gives the loss `self.kl_coeff`, and adapts it after each batch to the `kl` in its stats.

    Attributes:
        kl_coeff: the variable that holds the weight.
    """

    settings: Mapping[str, object] = {
        "kl_coeff": Setting(0.2, "First weight of the KL penalty; 0 turns it off.", non_negative),
        "kl_target": Setting(
            0.01, "The KL per round, in nats, that the weight steers towards.", positive
        ),
    }

    def _add_coefficients(self) -> None:
        super()._add_coefficients()
        weight = self.add_scalar("kl_coeff", 0.0)
        self.kl_coeff = weight
        coefficient = Coefficient(
            ("kl_coeff",),
            lambda: self.config["kl_coeff"],
            lambda: [weight],
            state_key="current_kl_coeff",
        )
        self.learner.coefficients.add("cur_kl_coeff", coefficient)

    @property
    def kl_coeff_val(self) -> float:
        """The value of `kl_coeff` now."""
        return shortest_decimal(read_scalar(self.kl_coeff))

    @property
    def kl_target(self) -> float:
        """The setting of that name."""
        return self.config["kl_target"]

    @kl_target.setter
    def kl_target(self, value: float) -> None:
        self.configure(kl_target=value)

    def update_kl(self, sampled_kl: float) -> float:
        """× 1.5 above twice `kl_target`, and × 0.5 below half of it (Schulman et al., 2017)."""
        value, (low, high) = self.kl_coeff_val, _KL_COEFF_RANGE
        if sampled_kl > 2.0 * self.kl_target:
            value = min(value * 1.5, max(value, high))
        elif sampled_kl < 0.5 * self.kl_target:
            value = max(value * 0.5, min(value, low))
        write_variable(self.kl_coeff, value)
        return self.kl_coeff_val

    def _finish_batch(self, batch: SampleBatch, stats: Stats) -> None:
        super()._finish_batch(batch, stats)
        stats["cur_kl_coeff"] = self.kl_coeff_val
        # A batch that could not be learned from says nothing about the size of a step.
        if "kl" in stats and not stats["skipped_updates"]:
            self.update_kl(stats["kl"])


class ValueNetworkMixin(Mixin):
    """A critic: it fills `vf_preds`, `advantages` and `value_targets`, all in the env's units.

    Add `value_loss` to the loss.

    Attributes:
        value_network: the critic. The mixin makes it unless `build_networks` did.
    """

    _has_critic = True
    settings: Mapping[str, object] = {
        "use_gae": Setting(True, "Use generalised advantages; False uses whole returns.", boolean),
        "lambda_": Setting(0.95, "GAE's trade of bias (0) against variance (1).", fraction),
        "vf_loss_coeff": Setting(0.5, "Weight of the critic's squared error.", non_negative),
        **CRITIC_SETTINGS,
        "centralized_critic": Setting(
            False, "The critic also sees a PettingZoo env's `state()` (MAPPO).", boolean, fixed=True
        ),
        "vf_share_layers": Setting(
            None,
            "Give the critic the policy's torso. None does so for large images and LSTMs.",
            optional(boolean),
            fixed=True,
        ),
    }

    def _complete_networks(self) -> None:
        super()._complete_networks()
        if not hasattr(self, "value_network"):
            shares = self.config["vf_share_layers"]
            own = [name for name in _OWN_CRITIC if self.config[name] != _OWN_CRITIC[name]]
            if own:
                if shares:
                    raise ValueError(f"`{own[0]}` does not go with `vf_share_layers=True`.")
            elif shares is None:
                shares = self.builder.sees_pictures or self.config.get("use_lstm")
            torsos = (layer.torso for layer in self.layers if isinstance(layer, Network))
            self.value_network = self.make_network(
                1, torso=next(torsos, None) if shares else None, is_critic=True, name="critic"
            )

    def extra_action_outputs(self, inputs: Inputs) -> dict[str, tf.Tensor]:
        values = self.value_network(inputs)[:, 0]
        if self.config["normalize_rewards"]:
            values = self.reward_moments.denormalize(values)
        return super().extra_action_outputs(inputs) | {"vf_preds": values}

    def value_loss(self, batch: Inputs) -> tf.Tensor:
        """The mean squared error of the critic, in the units that it learns in."""
        targets = batch["value_targets"]
        if self.config["normalize_rewards"]:
            targets = self.reward_moments.normalize(targets)
        return batch.mean(tf.square(self.value_network(batch)[:, 0] - targets))

    def value(self, observations: Tree, **columns: Tree) -> np.ndarray:
        """The values of a batch of observations. `columns` are views and `state_in_i`, if any."""
        inputs = self._predictor.checked_inputs(observations)
        rows = np.zeros(tree_length(inputs["obs"]), int)
        for name, blank in self.builder.example_columns().items():
            if name in columns:
                inputs[name] = tree_map(np.asarray, columns[name])
            elif name.startswith("state_in_"):
                inputs[name] = blank[rows]
            elif name != "obs":
                raise ValueError(f"This critic also needs `{name}`, as a keyword.")
        return self.action_runner.act_now(inputs)["vf_preds"]

    def _value(self, **input_dict: Tree) -> float:
        """RLlib's name: the value of one step, given as a batch of one."""
        observations = input_dict.pop("obs")
        try:
            self.observation_layout.batch(observations)
        except ValueError:
            observations = self.observation_layout.stack([observations])
        return float(self.value(observations, **input_dict)[0])

    def compute_advantages(self, batch: SampleBatch) -> SampleBatch:
        """Bootstraps wherever a trajectory is cut or truncated, with or without GAE."""
        if "vf_preds" not in batch:
            batch["vf_preds"] = self.value(batch["obs"], **batch.row_columns())
        if "values_bootstrapped" not in batch:
            batch["values_bootstrapped"] = self._values_after(batch)
        config = self.config
        estimate = add_vtrace if "behavior_logp" in batch else add_advantages
        return estimate(batch, config["gamma"], config["lambda_"] if config["use_gae"] else 1.0)

    def _values_after(self, batch: SampleBatch) -> np.ndarray:
        """For a hand-made batch; the collector supplies these itself."""
        values = np.zeros(batch.count, np.float32)
        if (is_cut := batch.trajectory_ends() & ~batch["terminateds"].astype(bool)).any():
            last = tree_rows(batch.row_columns(), is_cut)
            following = {
                n.replace("state_out", "state_in"): c for n, c in last.items() if "state_out" in n
            }
            following |= {
                name.removeprefix("new_"): c for name, c in last.items() if name.startswith("new_")
            }
            values[is_cut] = self.value(tree_rows(batch["new_obs"], is_cut), **following)
        return values

    def _finish_batch(self, batch: SampleBatch, stats: Stats) -> None:
        super()._finish_batch(batch, stats)
        if "vf_preds" in batch and "value_targets" in batch:
            targets = batch["value_targets"].astype(float)
            with np.errstate(invalid="ignore"):
                unexplained = (targets - batch["vf_preds"]).var() / max(targets.var(), 1e-12)
            stats["vf_explained_var"] = float(max(1.0 - unexplained, -1.0))


class TargetNetworkMixin(Mixin):
    """Keeps the second network of each of `target_pairs()` following the first."""

    settings: Mapping[str, object] = {
        "target_network_update_freq": Setting(
            500, "Env steps between target updates.", arguments.count
        ),
        "tau": Setting(
            1.0,
            "Share of the online weights in an update; 1 copies them.",
            arguments.number(0, 1, above_low=True),
        ),
    }

    def target_pairs(self) -> list[tuple[keras.Layer, keras.Layer]]:
        """(online, target) networks."""
        raise NotImplementedError(f"{type(self).__name__} must define `target_pairs()`.")

    def _complete_networks(self) -> None:
        super()._complete_networks()
        self.builder.set_targets(self.target_pairs())
        copiers = self._derived.new_table()
        # Keras would replace a dict that is an attribute with a tracked copy.
        self._copiers = lambda: copiers
        self._blend(1.0)

    def _blend(self, tau: float | tf.Tensor) -> None:
        for online, target in self.target_pairs():
            for source, copy in zip(online.weights, target.weights, strict=True):
                if (isinstance(tau, float) and tau == 1.0) or "float" not in copy.dtype:
                    copy.value.assign(source.value, read_value=False)
                else:
                    copy.value.assign_add(tau * (source.value - copy.value), read_value=False)

    def update_target(self, tau: float = 1.0) -> None:
        """target ← τ · online + (1 − τ) · target, for all weights, trainable or not."""
        tau = fraction("tau", tau) if isinstance(tau, numbers.Real) else tau
        if not (isinstance(tau, float) and tau == 1.0):
            return self._blend(tau)
        # One call, where eager assignments would cost as much as a small network's round.
        if "all" not in self._copiers():
            self._copiers()["all"] = trace(lambda: self._blend(1.0), [])
        self._copiers()["all"]()

    def _periods_due(self) -> int:
        clocks, period = self.run_state.clocks, max(self.config["target_network_update_freq"], 1)
        now = clocks.timestep + clocks.offline_steps
        due = now // period - clocks.last_target_update // period
        clocks.last_target_update = now
        return max(due, 0)

    def prepare_batch(self, batch: SampleBatch) -> dict[str, Tree]:
        columns, tau = super().prepare_batch(batch), self.config["tau"]
        if tau < 1.0 and "train_batch_size" in self.config:
            # The averaging that is due is spread over the batch's updates, in their compiled loop.
            count = batch.count
            periods = self._periods_due() / math.ceil(count / self.config["train_batch_size"])
            columns["target_tau"] = np.full(count, 1.0 - (1.0 - tau) ** periods, np.float32)
        return columns

    def after_update(self, minibatch: Inputs) -> None:
        super().after_update(minibatch)
        if "target_tau" in minibatch:
            tau = minibatch["target_tau"][0]
            tf.cond(tau > 0.0, lambda: self._blend(tau), lambda: None)

    def _finish_batch(self, batch: SampleBatch, stats: Stats) -> None:
        super()._finish_batch(batch, stats)
        if due := self._periods_due():
            self.update_target(1.0 - (1.0 - self.config["tau"]) ** due)
