"""What a policy can be asked about an observation, beside its action."""

from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from kerasrl_cb.networks.distributions import Distribution
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.utils.trees import Tree

OUTPUTS = ("actions", "probabilities", "action_logp", "q_values", "value")
# Gives `value` and `q_values`, as far as the algorithm has them, for a batch and its actions.
ValueReader = Callable[[Inputs, Distribution, Tree], dict[str, tf.Tensor]]


def reads_critics(wanted: Sequence[str] | None) -> bool:
    return wanted is not None and ("q_values" in wanted or "value" in wanted)


def read(
    wanted: Sequence[str],
    inputs: Inputs,
    distribution: Distribution,
    actions: Tree,
    read_values: ValueReader,
) -> dict[str, Tree]:
    """Those of `wanted` that the policy has. Critics run only if a value is among them."""
    found: dict[str, Tree] = {}
    if "probabilities" in wanted and hasattr(distribution, "probabilities"):
        found["probabilities"] = distribution.probabilities()
    if "action_logp" in wanted:
        found["action_logp"] = distribution.log_prob(actions)
    if reads_critics(wanted):
        found |= read_values(inputs, distribution, actions)
    return {name: found[name] for name in wanted if found.get(name) is not None}


def checked_outputs(outputs: object, offered: Sequence[str], owner: str) -> tuple[str, ...]:
    names = [outputs] if isinstance(outputs, str) else outputs
    if not isinstance(names, Iterable) or not (names := list(names)):
        raise TypeError(f"`outputs` must list some of {tuple(offered)}. Received: {outputs!r}")
    for name in names:
        if name not in offered:
            raise ValueError(f"{owner} has no output {name!r}. It offers: {', '.join(offered)}.")
    return tuple(dict.fromkeys(map(str, names)))
