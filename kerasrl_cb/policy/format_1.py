"""What files of format 1, and some of format 2, leave unsaid."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import keras

from kerasrl_cb.compute.private_keras import all_layers, learnable_weights
from kerasrl_cb.networks.normalizers import RunningMoments
from kerasrl_cb.policy.settings import declared_settings, experience_kind
from kerasrl_cb.utils.archive import Json
from kerasrl_cb.utils.config import Setting

if TYPE_CHECKING:
    from kerasrl_cb.policy.policy import Policy

Shapes = list[tuple[int, ...]]
_SHARED = "shared_object_id"
_MEMORY = {"use_lstm": False, "lstm_cell_size": 64, "max_seq_len": 16}
_STOCHASTIC = {"normalize_observations": True, "initial_log_std": -0.5}
_TWIN_CRITICS = {
    "hidden_units": (256, 256),
    "activation": "relu",
    "rollout_fragment_length": 1,
    "train_batch_size": 256,
    "replay_capacity": 1_000_000,
    "target_network_update_freq": 1,
    "tau": 0.005,
    "lr": 1e-3,
}
# The defaults of format 1, by the class that declared them. These never change.
_DEFAULTS: dict[str, dict[str, object]] = {
    "Policy": {
        "hidden_units": (64, 64),
        "activation": "tanh",
        "gamma": 0.99,
        "lr": 3e-4,
        "grad_clip": None,
        "normalize_observations": False,
        "normalize_rewards": False,
        "rollout_fragment_length": 256,
        "batch_mode": "truncate_episodes",
    },
    "Replayed": {
        "rollout_fragment_length": 4,
        "train_batch_size": 64,
        "gradient_steps": None,
        "learning_starts": 1000,
        "replay_capacity": 100_000,
        "n_step": 1,
        "prioritized_replay": False,
    },
    "LearningRateSchedule": {"lr_schedule": None},
    "EntropyCoeffSchedule": {"entropy_coeff": 0.0, "entropy_coeff_schedule": None},
    "KLCoeffMixin": {"kl_coeff": 0.2, "kl_target": 0.01},
    "ValueNetworkMixin": {
        "use_gae": True,
        "lambda_": 0.95,
        "vf_loss_coeff": 0.5,
        "vf_share_layers": None,
    },
    "TargetNetworkMixin": {"target_network_update_freq": 500, "tau": 1.0},
    "PPO": {
        **_STOCHASTIC,
        **_MEMORY,
        "standardize_advantages": True,
        "minibatch_size": 64,
        "num_sgd_iter": 10,
        "clip_param": 0.2,
        "grad_clip": 0.5,
        "normalize_rewards": True,
    },
    "A2C": {
        **_STOCHASTIC,
        **_MEMORY,
        "standardize_advantages": True,
        "rollout_fragment_length": 32,
        "lr": 1e-3,
        "grad_clip": 0.5,
        "normalize_rewards": True,
    },
    "PG": {
        **_STOCHASTIC,
        **_MEMORY,
        "standardize_advantages": True,
        "batch_mode": "complete_episodes",
        "rollout_fragment_length": 64,
        "lr": 3e-3,
    },
    "BC": {**_STOCHASTIC, "minibatch_size": 64, "lr": 1e-3},
    "DQN": {
        "double_q": True,
        "dueling": True,
        "epsilon_schedule": ((0, 1.0), (10_000, 0.02)),
        "hidden_units": (128, 128),
        "activation": "relu",
        "lr": 5e-4,
        "normalize_observations": True,
        "target_network_update_freq": 250,
    },
    "SAC": {**_TWIN_CRITICS, "initial_alpha": 1.0, "target_entropy": None},
    "TD3": {
        **_TWIN_CRITICS,
        "exploration_noise": 0.1,
        "target_noise": 0.2,
        "target_noise_clip": 0.5,
        "policy_delay": 2,
        "target_network_update_freq": 2,
    },
}
# Settings that came with format 3, at the values that do what the earlier formats did.
_BEFORE_FORMAT_3 = {
    "layer_norm": False,
    "normalize_all_inputs": False,
    "held_noise": 0.0,
    "weight_averaging_steps": 0,
    "adaptive_lr": False,
    "num_quantiles": None,
}


def later_settings(kind: type, version: int) -> dict[str, object]:
    """The settings of a class that a file of this version does not know."""
    declared = declared_settings(kind) if version < 3 else {}
    return {name: value for name, value in _BEFORE_FORMAT_3.items() if name in declared}


def defaults(policy: "Policy") -> dict[str, object]:
    """Format 1's weights files and checkpoints hold no settings. They were written under these."""
    values = _DEFAULTS["Policy"] | _DEFAULTS.get(experience_kind(type(policy)).__name__, {})
    values |= later_settings(type(policy), 1)
    for base in reversed(type(policy).__mro__):
        if not base.__module__.startswith("kerasrl_cb."):
            own = vars(base).get("settings", {})
            values |= {k: v.default if isinstance(v, Setting) else v for k, v in own.items()}
        elif base.__name__ != "Policy":
            values |= _DEFAULTS.get(base.__name__, {})
    return values | ({"channels_first": True} if _reads_images_otherwise(policy) else {})


def _reads_images_otherwise(policy: "Policy") -> bool:
    """Format 1 took any image whose first side is its shortest for channels first."""
    leaves = policy.observation_layout.leaves if policy.built else []
    return any(leaf.may_be_channels_first and not leaf.channels_first for leaf in leaves)


def check_inputs_are_alike(policy: "Policy") -> None:
    """Before weights of format 1 are loaded, whose shapes may fit all the same."""
    if _reads_images_otherwise(policy):
        raise ValueError(
            "These weights were trained with the images' first side as their channels. Make the "
            "policy with channels_first=True."
        )


def coefficient_settings(policy: "Policy") -> dict[str, object]:
    """Only a coefficient that adapts can be taken for one that was set by default."""
    values = defaults(policy)
    return {name: values[name] for name in ("lr", "lr_schedule", "kl_coeff") if name in values}


def _frozen_candidates(
    policy: "Policy",
) -> Iterator[tuple[list[keras.Variable], list[keras.Layer]]]:
    """The weights that the optimizer may have left out, with the frozen layers that no file shows.

    A file has its encoder's flags, but format 1 did not keep the encoder's clones in step.
    """
    fixed = [weight for target in policy.builder.targets for weight in target.weights]
    if encoders := policy.builder.encoders:
        flagged = [place for place, w in enumerate(encoders[0].weights) if not w.trainable]
        choices = [flagged, *(range(count) for count in range(len(encoders[0].weights) + 1))]
        weights = [encoder.weights for encoder in encoders]
        for choice in choices:
            for own, cloned in (
                (flagged, choice),
                (choice, flagged),
                (choice, choice),
                (choice, ()),
            ):
                places = [own, *[cloned] * (len(encoders) - 1)]
                yield (
                    [*fixed, *(w[p] for w, ps in zip(weights, places, strict=True) for p in ps)],
                    [],
                )
    for layer in all_layers(policy):
        yield [*fixed, *layer.weights], [layer]


def guess_optimized(policy: "Policy", shapes: Shapes) -> tuple[list[int], list[keras.Layer]] | None:
    """Which weights an optimizer with variables of these shapes was for, and what was frozen."""
    persistence, weights = policy.persistence, policy.weights
    if persistence.optimizer_shapes(current := policy.learner.optimized) == shapes:
        return current, []
    can_train = {id(w) for w in learnable_weights(policy)}
    saved_size = sum(math.prod(shape) for shape in shapes if shape)
    fitting: dict[tuple[int, ...], list[keras.Layer]] = {}
    tried: set[tuple[int, ...]] = set()
    for left_out, frozen in _frozen_candidates(policy):
        kept = can_train - set(map(id, left_out))
        places = tuple(place for place, weight in enumerate(weights) if id(weight) in kept)
        if places not in tried and _may_fit([weights[place] for place in places], saved_size):
            tried.add(places)
            if persistence.optimizer_shapes(places) == shapes:
                fitting[places] = frozen
    if not fitting:
        return None
    places, frozen = next(iter(fitting.items()))
    return list(places), frozen if len(fitting) == 1 else []


def _may_fit(weights: Sequence[keras.Variable], saved_size: int) -> bool:
    """Slots hold a whole number of values per weight, though some keep scalars apart."""
    sizes = [
        sum(math.prod(w.shape) for w in weights if w.shape or all_ranks) for all_ranks in (0, 1)
    ]
    return any(saved_size % size == 0 if size else not saved_size for size in sizes)


def with_shared_layers_marked(config: Json) -> Json:
    """Keras marked a layer that policies share at each occurrence but the first."""
    config = copy.deepcopy(config)
    unmarked: dict[str, dict[str, object]] = {}

    def visit(node: object) -> object:
        """Gives the node without its marks."""
        if isinstance(node, list):
            return list(map(visit, node))
        if not isinstance(node, dict):
            return node
        plain = {key: visit(value) for key, value in node.items() if key != _SHARED}
        if isinstance(node.get("config"), dict) and "trainable" in node["config"]:
            first = unmarked.setdefault(repr(plain), node)
            if _SHARED in node:
                first.setdefault(_SHARED, node[_SHARED])
        return plain

    visit(config["policies"])
    return config


class ValueMoments(RunningMoments):
    """Keras files a layer under its class's name. In format 1, PPO's moments had this one."""

    def load_own_variables(self, store: object) -> None:
        super().load_own_variables(store)
        self.__class__ = RunningMoments  # type: ignore[assignment]


def expect_layer_names(policy: "Policy", is_format_1: bool) -> None:
    if (moments := policy.builder.reward_moments) is not None:
        had_own_class = is_format_1 and policy.learner.experience.critic_refits
        moments.__class__ = ValueMoments if had_own_class else RunningMoments
