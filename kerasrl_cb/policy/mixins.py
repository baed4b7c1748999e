"""Parts of algorithms, listed before `Policy` among a class's bases.

Each keeps its state in a weight. Compiled code reads the weight, so a change never retraces, and
it is saved with the model.
"""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasrl_cb.callbacks.keras_bridge import rate_conflict
from kerasrl_cb.compute.private_tensorflow import read_scalar, write_variable
from kerasrl_cb.data.returns import add_advantages
from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.learning.gradients import compute_gradients
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.networks.network import Network
from kerasrl_cb.policy.runtime import PolicyPart
from kerasrl_cb.policy.schedules import PiecewiseSchedule, check_points
from kerasrl_cb.policy.settings import Setting
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.arguments import boolean, fraction, non_negative, optional, positive
from kerasrl_cb.utils.trees import Tree, tree_length, tree_map, tree_rows

__all__ = [
    "EntropyCoeffSchedule",
    "KLCoeffMixin",
    "LearningRateSchedule",
    "TargetNetworkMixin",
    "ValueNetworkMixin",
    "compute_gradients",
]

Stats = dict[str, Any]
# Within this range the KL coefficient stays finite, and can come back in a few dozen rounds.
_KL_COEFF_RANGE = (1e-6, 1e4)


def _rate_owners(optimizer: Any) -> list[Any]:
    return getattr(optimizer, "optimizers", [optimizer])


class LearningRateSchedule(PolicyPart):
    """Makes the optimizer's rate follow `lr_schedule`."""

    settings: dict[str, Any] = {
        "lr_schedule": Setting(
            None, "(timestep, rate) points, in place of `lr`.", optional(check_points)
        )
    }

    def add_mixin_weights(self) -> None:
        super().add_mixin_weights()
        points = self.config["lr_schedule"]
        self._lr_schedule = points and PiecewiseSchedule(points)

    @property
    def cur_lr(self) -> Any:
        """The optimizer's own rate."""
        return _rate_owners(self.optimizer)[0].learning_rate

    def check_optimizer(self, optimizer: keras.optimizers.Optimizer) -> None:
        super().check_optimizer(optimizer)
        for owner in _rate_owners(optimizer) if self._lr_schedule else ():
            if not isinstance(owner.learning_rate, keras.Variable):
                raise rate_conflict(self.policy_id, "the optimizer's own schedule")
            write_variable(owner.learning_rate, self._lr_schedule(self.timestep))

    def on_global_var_update(self, global_vars: Mapping[str, Any]) -> None:
        super().on_global_var_update(global_vars)
        if self._lr_schedule:
            self.check_optimizer(self.optimizer)

    def advance(self, env_steps: int, agent_steps: int) -> None:
        if self._lr_schedule and read_scalar(self.cur_lr) != np.float32(
            self._lr_schedule(self.timestep)
        ):
            raise rate_conflict(self.policy_id, "a callback")
        super().advance(env_steps, agent_steps)

    def reported_coefficients(self) -> dict[str, Any]:
        return super().reported_coefficients() | {"cur_lr": self.cur_lr}


def _points_or_steps(name: str, schedule: Any) -> Any:
    if isinstance(schedule, numbers.Real):
        return arguments.positive_count(name, schedule)
    return check_points(name, schedule)


class EntropyCoeffSchedule(PolicyPart):
    """Gives the loss `self.entropy_coeff`, which follows `entropy_coeff_schedule`."""

    settings: dict[str, Any] = {
        "entropy_coeff": Setting(0.0, "Weight of the entropy bonus.", non_negative),
        "entropy_coeff_schedule": Setting(
            None,
            "(timestep, weight) points, or the timestep at which a linear decay reaches 0.",
            optional(_points_or_steps),
        ),
    }

    def add_mixin_weights(self) -> None:
        super().add_mixin_weights()
        start, points = self.config["entropy_coeff"], self.config["entropy_coeff_schedule"]
        points = [(0, start), (points, 0.0)] if isinstance(points, int) else points
        self._entropy_schedule = PiecewiseSchedule(points) if points else None
        self.entropy_coeff = self.add_scalar(
            "entropy_coeff", self._entropy_schedule(0) if self._entropy_schedule else start
        )

    def on_global_var_update(self, global_vars: Mapping[str, Any]) -> None:
        super().on_global_var_update(global_vars)
        if self._entropy_schedule:
            write_variable(self.entropy_coeff, self._entropy_schedule(self.timestep))

    def reported_coefficients(self) -> dict[str, Any]:
        return super().reported_coefficients() | {"entropy_coeff": self.entropy_coeff}


class KLCoeffMixin(PolicyPart):
    """Gives the loss `self.kl_coeff`, and adapts it after each batch to the `kl` in its stats."""

    settings: dict[str, Any] = {
        "kl_coeff": Setting(0.2, "First weight of the KL penalty; 0 turns it off.", non_negative),
        "kl_target": Setting(
            0.01, "The KL per round, in nats, that the weight steers towards.", positive
        ),
    }

    def add_mixin_weights(self) -> None:
        super().add_mixin_weights()
        self.kl_coeff = self.add_scalar("kl_coeff", self.config["kl_coeff"])
        self.kl_target = self.config["kl_target"]

    @property
    def kl_coeff_val(self) -> float:
        # The shortest decimal that is this float32: 0.2, and not 0.20000000298.
        return float(str(np.float32(read_scalar(self.kl_coeff))))

    def update_kl(self, sampled_kl: float) -> float:
        """× 1.5 above twice `kl_target`, and × 0.5 below half of it (Schulman et al., 2017)."""
        value, (low, high) = self.kl_coeff_val, _KL_COEFF_RANGE
        if sampled_kl > 2.0 * self.kl_target:
            value = min(value * 1.5, max(value, high))
        elif sampled_kl < 0.5 * self.kl_target:
            value = max(value * 0.5, min(value, low))
        write_variable(self.kl_coeff, value)
        return self.kl_coeff_val

    def finish_batch(self, batch: SampleBatch, stats: Stats) -> None:
        super().finish_batch(batch, stats)
        stats["cur_kl_coeff"] = self.kl_coeff_val
        # A batch that could not be learned from says nothing about the size of a step.
        if "kl" in stats and not stats["skipped_updates"]:
            self.update_kl(stats["kl"])

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"current_kl_coeff": self.kl_coeff_val}

    def stage_state(self, state: Mapping[str, Any]) -> Callable[[], None]:
        apply_rest = super().stage_state(state)
        value = non_negative(
            "current_kl_coeff", state.get("current_kl_coeff", self.config["kl_coeff"])
        )

        def apply() -> None:
            apply_rest()
            self.kl_coeff.assign(value)

        return apply


class ValueNetworkMixin(PolicyPart):
    """A critic: it fills `vf_preds`, `advantages` and `value_targets`, all in the env's units.

    It makes `self.value_network` unless `build_networks` did. Add `value_loss` to the loss.
    """

    has_critic = True
    settings: dict[str, Any] = {
        "use_gae": Setting(True, "Use generalised advantages; False uses whole returns.", boolean),
        "lambda_": Setting(0.95, "GAE's trade of bias (0) against variance (1).", fraction),
        "vf_loss_coeff": Setting(0.5, "Weight of the critic's squared error.", non_negative),
        "vf_share_layers": Setting(
            None,
            "Give the critic the policy's torso. None does so for large images and LSTMs.",
            optional(boolean),
        ),
    }

    def build_for_mixins(self) -> None:
        super().build_for_mixins()
        if not hasattr(self, "value_network"):
            shares = self.config["vf_share_layers"]
            if shares is None:
                shares = self.sees_pictures or self.config.get("use_lstm")
            torsos = (layer.torso for layer in self.layers if isinstance(layer, Network))
            self.value_network = self.make_network(
                1, torso=next(torsos, None) if shares else None, name="critic"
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

    def value(self, observations: Any, **columns: Any) -> np.ndarray:
        """The values of a batch of observations. `columns` are views and `state_in_i`, if any."""
        inputs = self.checked_inputs(observations)
        rows = np.zeros(tree_length(inputs["obs"]), int)
        for name, blank in self.example_columns().items():
            if name in columns:
                inputs[name] = tree_map(np.asarray, columns[name])
            elif name.startswith("state_in_"):
                inputs[name] = blank[rows]
            elif name != "obs":
                raise ValueError(f"This critic also needs the view `{name}`, as a keyword.")
        return self.action_runner.act_now(inputs)["vf_preds"]

    def _value(self, **input_dict: Any) -> float:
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
        return add_advantages(
            batch, config["gamma"], config["lambda_"] if config["use_gae"] else 1.0
        )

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

    def finish_batch(self, batch: SampleBatch, stats: Stats) -> None:
        super().finish_batch(batch, stats)
        if "vf_preds" in batch and "value_targets" in batch:
            targets = batch["value_targets"].astype(float)
            with np.errstate(invalid="ignore"):
                unexplained = (targets - batch["vf_preds"]).var() / max(targets.var(), 1e-12)
            stats["vf_explained_var"] = float(max(1.0 - unexplained, -1.0))


class TargetNetworkMixin(PolicyPart):
    """Keeps the second network of each of `target_pairs()` following the first."""

    settings: dict[str, Any] = {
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

    def build_for_mixins(self) -> None:
        super().build_for_mixins()
        for _, target in self.target_pairs():
            target.trainable = False
        self._blend(1.0)

    def _blend(self, tau: Any) -> None:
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
        compiled = self._runtime.compiled
        if "target copy" not in compiled:
            copy = tf.function(lambda: self._blend(1.0), autograph=False)
            compiled["target copy"] = copy.get_concrete_function()
        compiled["target copy"]()

    def _periods_due(self) -> int:
        counters, period = self.counters, max(self.config["target_network_update_freq"], 1)
        now = counters["timestep"] + counters["offline_steps"]
        due, counters["last_target_update"] = (
            now // period - counters["last_target_update"] // period,
            now,
        )
        return max(due, 0)

    def prepare_batch(self, batch: SampleBatch) -> dict[str, Tree]:
        columns, tau = super().prepare_batch(batch), self.config["tau"]
        if tau < 1.0 and self.off_policy:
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

    def finish_batch(self, batch: SampleBatch, stats: Stats) -> None:
        super().finish_batch(batch, stats)
        if due := self._periods_due():
            self.update_target(1.0 - (1.0 - self.config["tau"]) ** due)
