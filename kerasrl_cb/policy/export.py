"""SavedModel, LiteRT and ONNX files, all traced from the policy's serving function."""

import inspect
import keyword
import re
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tensorflow.types.experimental import PolymorphicFunction

from kerasrl_cb.compute.converters import to_litert, to_onnx
from kerasrl_cb.compute.portable import unrolled
from kerasrl_cb.compute.private_keras import all_layers
from kerasrl_cb.compute.tracing import TRACING_LOCK, FlatFunction, variables_read_by
from kerasrl_cb.policy.export_check import first_difference, trial_observations
from kerasrl_cb.policy.export_names import OuterForm, with_text_keys
from kerasrl_cb.policy.serving import Serving
from kerasrl_cb.sampling.protocols import ActingModel
from kerasrl_cb.sampling.readings import reads_critics
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.spaces.masks import mask_format
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.files import PathLike, publish_folder, replacing, scratch_beside
from kerasrl_cb.utils.trees import Tree, tree_leaves, tree_like

FORMATS = {"tf_saved_model": "", "litert": ".tflite", "onnx": ".onnx"}
_CONVERTERS = {"litert": to_litert, "onnx": to_onnx}
Weights = list[tuple[keras.Variable, np.ndarray | tf.Tensor]]


def _flat_names(layout: Layout, root: str, taken: set[str], *, with_root: bool) -> list[str]:
    """Each leaf's path as an identifier that is not yet `taken`."""
    names = []
    for leaf in layout.leaves:
        name = re.sub(r"[^A-Za-z0-9_]", "_", "_".join(map(str, leaf.path)))
        if with_root or not name[:1].isalpha() or keyword.iskeyword(name):
            name = f"{root}_{name}" if name else root
        while name in taken:
            name += "_"
        taken.add(name)
        names.append(name)
    return names


def _frozen(
    function: Callable[..., Tree], specs: dict[str, Tree], weights: Weights
) -> PolymorphicFunction:
    """A `tf.function` whose arguments have these names and specs, with `weights` as constants."""

    def named(*values: Tree) -> Tree:
        with keras.StatelessScope(weights):
            return function(*values)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    named.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in specs])  # type: ignore[attr-defined]
    return tf.function(named, input_signature=list(specs.values()), autograph=False)


class _Endpoints:
    """The functions that an export offers. Only the constructor reads the policy."""

    def __init__(self, policy: ActingModel, wanted: tuple[str, ...] | None, has_text: bool) -> None:
        self._wanted = wanted
        self._serving = Serving(policy, with_critic=reads_critics(wanted))
        self._noise_size = policy.builder.noise_size
        self._form = OuterForm(policy.builder.visible, policy.action_layout, has_text=has_text)
        self.observations, self._actions = self._form.observations, policy.action_layout
        self.layers, variables = all_layers(policy), policy.variables
        acted = list(policy.action_runner.functions.values())
        seen = [columns["obs"] for compiled in acted for columns in compiled.seen_inputs()]
        self.seen = list(map(self._form.outward, seen))
        self.specs: dict[str, Tree] = {"observations": self._form.specs()}
        if state := self._serving.initial_state:
            self.specs["state"] = [tf.TensorSpec((None, *part.shape)) for part in state]
        if self._serving.needs_prev_reward:
            self.specs["prev_reward"] = tf.TensorSpec((None,))
        if policy.action_runner.needs_info_mask:
            self.specs["action_mask"] = tf.TensorSpec((None, mask_format(self._actions).flat_width))
        self.sample_specs = {
            "observations": None,
            "seed": tf.TensorSpec(None, tf.int32),
        } | self.specs

        sample = _frozen(self.nested(self.sample_specs), self.sample_specs, [])
        read = variables_read_by(sample.get_concrete_function(), variables)
        self.weights = [(variable, np.asarray(variable.value.numpy())) for variable in read]

    def _act(self, given: dict[str, Tree]) -> tuple[Tree, list[tf.Tensor]]:
        columns: dict[str, Tree] = {
            name: given[name] for name in ("prev_reward", "action_mask") if name in given
        }
        columns |= {
            "obs": self._form.inward(given["observations"]),
            "state": tuple(given.get("state", ())),
        }
        if "seed" in given:
            seed = tf.concat([tf.reshape(given["seed"], [-1]), [0]], axis=0)[:2]
            shape = (tf.shape(tree_leaves(columns["obs"])[0])[0], self._noise_size)
            columns["noise"] = tf.random.stateless_uniform(shape, seed)
        result, state = self._serving.answer(columns, self._wanted)
        named = result if self._wanted else {"actions": result}
        if "actions" in named:
            named["actions"] = self._form.actions(named["actions"])
        return named, list(state)

    def nested(self, specs: dict[str, Tree]) -> Callable[..., Tree]:
        def run(*values: Tree) -> Tree:
            named, state = self._act(dict(zip(specs, values, strict=True)))
            result = with_text_keys(named if self._wanted else named["actions"])
            return (result, state) if state else result

        return run

    def flat(self, specs: dict[str, Tree]) -> tuple[FlatFunction, dict[str, tf.TensorSpec]]:
        """The same with named tensors only, as TensorFlow Serving and the converters need."""
        states = [f"state_in_{index}" for index in range(len(specs.get("state", ())))]
        others = [name for name in specs if name not in ("observations", "state")]
        taken = {*states, *others}
        outputs = {
            name: _flat_names(self._actions, name, taken, with_root=True)
            for name in ("actions", "probabilities")
            if name in (self._wanted or ("actions",))
        }
        observed = _flat_names(self.observations, "observations", taken, with_root=False)
        flat_specs = [
            *tree_leaves(specs["observations"]),
            *specs.get("state", ()),
            *(specs[n] for n in others),
        ]
        named = {
            name: tf.TensorSpec(spec.shape, spec.dtype, name)
            for name, spec in zip([*observed, *states, *others], flat_specs, strict=True)
        }

        def run(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
            given = dict(zip(named, tensors, strict=True))
            nested = {name: given[name] for name in others}
            nested["observations"] = tree_like(
                specs["observations"], [given[name] for name in observed]
            )
            found, state = self._act(nested | {"state": [given[name] for name in states]})
            results = {
                # ONNX has one namespace, so beside an input `value` the output is `value_`.
                key + "_" * (key in given): leaf
                for name, tree in found.items()
                for key, leaf in zip(outputs.get(name, [name]), tree_leaves(tree), strict=True)
                if 0 not in leaf.shape[1:]
            }
            return results | {f"state_out_{index}": part for index, part in enumerate(state)}

        return run, named

    def initial_state(self, *, flat: bool) -> PolymorphicFunction:
        def run(batch_size: tf.Tensor) -> Tree:
            state = [tf.zeros((batch_size, *part.shape)) for part in self._serving.initial_state]
            return (
                {f"state_in_{index}": part for index, part in enumerate(state)} if flat else state
            )

        return _frozen(run, {"batch_size": tf.TensorSpec((), tf.int32, "batch_size")}, [])


def _write_saved_model(endpoints: _Endpoints, path: Path) -> None:
    """The weights are constants in the graph, so a SavedModel changes in a single rename."""
    if path.is_file():
        raise FileExistsError(f"{path} is a file, but a SavedModel is a folder.")
    # As tensors, the weights are stored once for all endpoints.
    weights = [(variable, tf.constant(value)) for variable, value in endpoints.weights]
    module, signatures = tf.Module(), {}
    for name, specs in (("serve", endpoints.specs), ("sample", endpoints.sample_specs)):
        setattr(module, name, _frozen(endpoints.nested(specs), specs, weights))
        signatures[name] = _frozen(*endpoints.flat(specs), weights)
    signatures["serving_default"] = signatures["serve"]
    if "state" in endpoints.specs:
        module.initial_state = endpoints.initial_state(flat=False)
        signatures["initial_state"] = endpoints.initial_state(flat=True)
    module.untracked_by_keras = list(module.sample.get_concrete_function().variables)
    with scratch_beside(path) as folder:
        tf.saved_model.save(module, str(folder / "model"), signatures)
        # Until the graph is replaced, the old one is whole and needs nothing that changes.
        publish_folder(folder / "model", path, last="saved_model.pb")


def _converted(endpoints: _Endpoints, format: str) -> bytes:
    serve, named = endpoints.flat(endpoints.specs)
    specs, weights = list(named.values()), endpoints.weights
    trials = trial_observations(endpoints.observations, endpoints.seen)
    remedy = 'format="tf_saved_model" takes any model.'
    try:
        with unrolled(endpoints.layers):
            traced = _frozen(serve, named, weights).get_concrete_function()
        converted = _CONVERTERS[format](traced, specs)
        difference = first_difference(converted, serve, specs, weights, trials)
    except ImportError:
        raise
    except Exception as error:
        raise ValueError(
            f"This policy does not run in {format} with built-in operators; {remedy} "
            f"The converter said: {error!s:.1500}"
        ) from error
    if difference is not None:
        raise ValueError(
            f"This policy would act differently in {format}: {difference}. Nothing was written. "
            f"An operator of the model behaves differently there; {remedy}"
        )
    return converted.content


def check_exportable(policy: ActingModel, outputs: object) -> tuple[str, ...] | None:
    """Returns the names in `outputs`."""
    policy.builder.require_built()
    if policy.action_runner.is_scripted:
        raise ValueError(
            f"{type(policy).__name__} has its own `compute_actions`, which acts in Python, so it "
            "cannot be exported. Move that logic into `action_distribution`."
        )
    wanted = None if outputs is None else policy.action_runner.checked_outputs(outputs)
    if reads_critics(wanted) and policy.config.get("privileged_keys"):
        raise ValueError(
            "An export has no `privileged_keys`, so it cannot give a value. Use `predict`."
        )
    return wanted


def export_policy(policy: ActingModel, filepath: PathLike, format: str, outputs: object) -> None:
    arguments.one_of(*FORMATS)("format", format)
    wanted = check_exportable(policy, outputs)
    path = Path(filepath).resolve()
    with TRACING_LOCK:
        endpoints = _Endpoints(policy, wanted, has_text=format == "tf_saved_model")
        if format == "tf_saved_model":
            _write_saved_model(endpoints, path)
            return
        content = _converted(endpoints, format)
    with replacing(path) as draft:
        draft.write_bytes(content)
