"""Writes api.md from the docstrings and the declared settings: `python -m docs.make_api`."""

import inspect
import re
from pathlib import Path
from types import FunctionType

import kerasrl_cb as rl
from kerasrl_cb.policy.settings import declared_settings

EXPORTED = [
    getattr(module, name) for module in (rl, rl.mixins, rl.callbacks) for name in module.__all__
] + [rl.schedules.PiecewiseSchedule]
ITEMS = list(dict.fromkeys(item for item in EXPORTED if callable(item)))
ALGORITHMS = [
    item
    for item in ITEMS
    if inspect.isclass(item)
    and issubclass(item, rl.Policy)
    and item.compute_loss is not rl.Policy.compute_loss
]
# By the module that defines an item; the first match counts.
SECTIONS = {
    "Writing an algorithm": ("policy.mixins", "learning", "networks", "utils"),
    "Policies": ("policy", "algorithms", "training.algorithm"),
    "Data": ("data", "evaluation", "sampling.sample_collector"),
    "Compiled envs": ("envs.tensor_env",),
    "Callbacks": ("",),
}


def section_of(item) -> str:
    module = item.__module__.removeprefix("kerasrl_cb.")
    return next(title for title, prefixes in SECTIONS.items() if module.startswith(prefixes))


def members(cls) -> dict:
    """Its own, and those of the bases that have no entry, unless a listed base shares them."""
    covered = {base for other in cls.__mro__[1:] if other in ITEMS for base in other.__mro__}
    own = [b for b in cls.__mro__ if b not in covered and b.__module__.startswith("kerasrl_cb")]
    return {name: member for base in own[::-1] for name, member in vars(base).items()}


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
    named = members(item).items() if is_class and item not in ALGORITHMS else ()
    for name, member in named:
        if (
            name.startswith("_")
            or not isinstance(member, property | FunctionType)
            or not member.__doc__
        ):
            continue
        heading = name if isinstance(member, property) else call(name, member)
        parts += [f"**`{heading}`**", prose(member)]
    return parts


def settings_table() -> str:
    declared = {cls.__name__: declared_settings(cls) for cls in ALGORITHMS}
    lines = ["| Setting | Meaning | Default |", "|---|---|---|"]
    for name in {name: None for own in declared.values() for name in own}:
        owners = {label: own[name] for label, own in declared.items() if name in own}
        by_default: dict[str, list[str]] = {}
        for label, setting in owners.items():
            other = setting.for_other_networks
            text = f"`{setting.default!r}`" + ("" if other is None else f", or `{other!r}`†")
            by_default.setdefault(text, []).append(label)
        defaults = [
            value + (f" ({', '.join(who)})" if len(who) < len(declared) else "")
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
        "† With `hidden_units`, an `encoder`, or images of 36×36 and up.",
    ]
    for title in sorted(SECTIONS, key=lambda title: title != "Policies"):
        items = [item for item in ITEMS if section_of(item) == title]
        parts += [f"## {title}", *(part for item in items for part in describe(item))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), encoding="utf-8")
