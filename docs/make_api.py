"""Writes api.md from the docstrings and the declared settings: `python -m docs.make_api`."""

import inspect
import re
from pathlib import Path

import kerasrl_cb as rl
from kerasrl_cb.policy.settings import declared_settings

ALGORITHMS = [rl.PPO, rl.A2C, rl.PG, rl.DQN, rl.SAC, rl.TD3, rl.BC]
SECTIONS = {
    "Policies": [rl.Policy, *ALGORITHMS, rl.RandomPolicy, rl.MultiAgentPolicy, rl.Algorithm],
    "Writing an algorithm": [
        rl.Setting,
        rl.Inputs,
        rl.schedules.PiecewiseSchedule,
        *(getattr(rl.mixins, name) for name in rl.mixins.__all__),
    ],
    "Data": [
        *(rl.SampleBatch, rl.MultiAgentBatch, rl.ViewRequirement, rl.SampleCollector),
        *(rl.ReplayBuffer, rl.compute_advantages, rl.load_samples),
    ],
    "Callbacks": [
        *dict.fromkeys(getattr(rl.callbacks, name) for name in rl.callbacks.__all__),
        *(rl.Episode, rl.RolloutWorker, rl.EnvContext, rl.plot_history),
    ],
}
# A policy has many more public names, which the training loop uses.
POLICY_METHODS = """
    fit evaluate predict compile compute_actions compute_single_action
    compute_actions_from_input_dict get_initial_state learn_on_batch postprocess_trajectory
    on_global_var_update save save_weights load_weights get_state set_state export build_networks
    make_network make_distribution action_distribution compute_loss train_step minimize td_targets
    loss_noise after_learn add_scalar
""".split()  # noqa: SIM905


def prose(documented) -> str:
    text = inspect.cleandoc(documented.__doc__)
    text = re.sub(r"(?ms)^(>>> .*?)(?=\n\n|\Z)", r"```pycon\n\1\n```", text)
    text = re.sub(r"(?m)^(Args|Attributes|Returns):$", r"\1:\n", text).replace("```python", "```py")
    text = re.sub(r"(?m)^    (\w+): ", r"- `\1`: ", text)
    return re.sub(
        r"(?s)Returns:\n\n(.*)", lambda match: "Returns: " + " ".join(match[1].split()), text
    )


def call(name: str, function) -> str:
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return re.sub(r"=<.*? at 0x\w+>", "=...", f"{name}{inspect.Signature(plain)}")


def describe(item) -> list[str]:
    is_class = inspect.isclass(item)
    takes_arguments = not is_class or inspect.isfunction(vars(item).get("__init__"))
    parts = [f"### {item.__name__}"]
    parts += [f"`{call(item.__name__, item.__init__ if is_class else item)}`"] * takes_arguments
    parts.append(prose(item))
    names = (
        POLICY_METHODS
        if item is rl.Policy
        else vars(item)
        if is_class and item not in ALGORITHMS
        else ()
    )
    for name in names:
        method = getattr(item, name, None)
        if inspect.isfunction(method) and method.__doc__ and not name.startswith("_"):
            parts += [f"**`{call(name, method)}`**", prose(method)]
    return parts


def settings_table() -> str:
    declared = {cls.__name__: declared_settings(cls) for cls in ALGORITHMS}
    lines = ["| Setting | Meaning | Default |", "|---|---|---|"]
    for name in {name: None for own in declared.values() for name in own}:
        owners = {label: own[name] for label, own in declared.items() if name in own}
        by_default: dict[str, list[str]] = {}
        for label, setting in owners.items():
            by_default.setdefault(repr(setting.default), []).append(label)
        defaults = [
            f"`{value}`" + (f" ({', '.join(who)})" if len(who) < len(declared) else "")
            for value, who in by_default.items()
        ]
        lines.append(
            f"| `{name}` | {next(iter(owners.values())).meaning} | {'; '.join(defaults)} |"
        )
    return "\n".join(lines)


def reference() -> str:
    parts = [
        "# API reference",
        "Made from the docstrings by `python -m docs.make_api`.",
        "## Settings",
        settings_table(),
    ]
    for title, items in SECTIONS.items():
        parts += [f"## {title}", *(part for item in items for part in describe(item))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), encoding="utf-8")
