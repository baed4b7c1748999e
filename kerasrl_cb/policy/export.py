"""SavedModel, LiteRT and ONNX files, all traced from the policy's serving function."""

import inspect
import keyword
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasrl_cb.compute import runners
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.files import PathLike, publish, quiet_stderr, replacing, scratch_beside
from kerasrl_cb.utils.trees import Tree, tree_leaves, tree_like, tree_map

FORMATS = {"tf_saved_model": "", "litert": ".tflite", "onnx": ".onnx"}
_ONNX_OPSET = 17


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


def _with_parameters(function: Callable[..., Any], specs: dict[str, Any]) -> Any:
    """A `tf.function` whose arguments have these names and specs."""

    def named(*values: Any) -> Any:
        return function(dict(zip(specs, values, strict=True)))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    named.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in specs])  # type: ignore[attr-defined]
    return tf.function(named, input_signature=list(specs.values()), autograph=False)


class _Endpoints:
    """The weights are constants in the graph, so a SavedModel changes in a single rename."""

    def __init__(self, policy: Any, shares_constants: bool) -> None:
        self._policy, self._serving = policy, policy.serving(False)
        observations = policy.observation_layout
        self.specs: dict[str, Any] = {
            "observations": tree_map(
                lambda f: tf.TensorSpec((None, *f.shape), f.dtype), observations.tree
            )
        }
        if state := self._serving.initial_state:
            self.specs["state"] = [tf.TensorSpec((None, *part.shape)) for part in state]
        if self._serving.needs_prev_reward:
            self.specs["prev_reward"] = tf.TensorSpec((None,))
        if policy.needs_info_mask:
            self.specs["action_mask"] = tf.TensorSpec((None, sum(policy.action_layout.choices)))
        self.sample_specs = {
            "observations": None,
            "seed": tf.TensorSpec(None, tf.int32),
        } | self.specs

        self._frozen: list[tuple[keras.Variable, Any]] = []
        read = {id(v) for v in self.nested(self.sample_specs).get_concrete_function().variables}
        # Endpoints share a captured tensor, but the ONNX converter would take it for an input.
        freeze = tf.constant if shares_constants else np.asarray
        self._frozen = [(v, freeze(v.numpy())) for v in policy.variables if id(v.value) in read]

    def _act(self, given: dict[str, Any]) -> tuple[Tree, list[tf.Tensor]]:
        policy = self._policy
        columns: dict[str, Any] = {
            name: given[name] for name in ("prev_reward", "action_mask") if name in given
        }
        columns |= {"obs": given["observations"], "state": tuple(given.get("state", ()))}
        if "seed" in given:
            seed = tf.concat([tf.reshape(given["seed"], [-1]), [0]], axis=0)[:2]
            shape = (tf.shape(tree_leaves(columns["obs"])[0])[0], policy.noise_size)
            columns["noise"] = tf.random.stateless_uniform(shape, seed)
        with keras.StatelessScope(self._frozen):
            outputs = self._serving.step(columns)
        actions = tree_map(
            lambda f, x: tf.cast(x, f.dtype), policy.action_layout.tree, outputs["env_actions"]
        )
        return actions, list(outputs["state"])

    def nested(self, specs: dict[str, Any]) -> Any:
        def run(given: dict[str, Any]) -> Any:
            actions, state = self._act(given)
            return (actions, state) if state else actions

        return _with_parameters(run, specs)

    def flat(self, specs: dict[str, Any]) -> Any:
        """The same with named tensors only, as TensorFlow Serving and the converters need."""
        policy = self._policy
        states = [f"state_in_{index}" for index in range(len(specs.get("state", ())))]
        others = [name for name in specs if name not in ("observations", "state")]
        taken = {*states, *others}
        outputs = _flat_names(policy.action_layout, "actions", taken, with_root=True)
        observed = _flat_names(policy.observation_layout, "observations", taken, with_root=False)
        flat_specs = [
            *tree_leaves(specs["observations"]),
            *specs.get("state", ()),
            *(specs[n] for n in others),
        ]
        named = {
            name: tf.TensorSpec(spec.shape, spec.dtype, name)
            for name, spec in zip([*observed, *states, *others], flat_specs, strict=True)
        }

        def run(given: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            nested = {name: given[name] for name in others}
            nested["observations"] = tree_like(
                specs["observations"], [given[name] for name in observed]
            )
            actions, state = self._act(nested | {"state": [given[name] for name in states]})
            results = dict(zip(outputs, tree_leaves(actions), strict=True))
            return results | {f"state_out_{index}": part for index, part in enumerate(state)}

        return _with_parameters(run, named)

    def initial_state(self, *, flat: bool) -> Any:
        def run(given: dict[str, tf.Tensor]) -> Any:
            state = [
                tf.zeros((given["batch_size"], *part.shape)) for part in self._serving.initial_state
            ]
            return (
                {f"state_in_{index}": part for index, part in enumerate(state)} if flat else state
            )

        return _with_parameters(run, {"batch_size": tf.TensorSpec((), tf.int32, "batch_size")})


def _write_saved_model(endpoints: _Endpoints, path: Path) -> None:
    if path.is_file():
        raise FileExistsError(f"{path} is a file, but a SavedModel is a folder.")
    module = tf.Module()
    module.serve, module.sample = map(endpoints.nested, (endpoints.specs, endpoints.sample_specs))
    serve = endpoints.flat(endpoints.specs)
    signatures = {
        "serving_default": serve,
        "serve": serve,
        "sample": endpoints.flat(endpoints.sample_specs),
    }
    if "state" in endpoints.specs:
        module.initial_state = endpoints.initial_state(flat=False)
        signatures["initial_state"] = endpoints.initial_state(flat=True)
    module.untracked_by_keras = list(module.sample.get_concrete_function().variables)
    with scratch_beside(path) as folder:
        draft = folder / "model"
        tf.saved_model.save(module, str(draft), signatures)
        if not path.exists():
            for file in filter(Path.is_file, draft.rglob("*")):
                publish(file, file)
            draft.rename(path)
            return
        # The graph goes last: until then, the old one is whole and needs nothing that changes.
        for file in sorted(
            filter(Path.is_file, draft.rglob("*")), key=lambda f: f.name == "saved_model.pb"
        ):
            publish(file, path / file.relative_to(draft))


def _trial_inputs(serve: Any) -> dict[str, np.ndarray]:
    return {
        s.name: np.ones((2, *s.shape[1:]), s.dtype.as_numpy_dtype) for s in serve.input_signature
    }


def _as_litert(serve: Any) -> bytes:
    arguments.import_extra("ai_edge_litert", "litert")
    model = runners.to_litert(serve.get_concrete_function())
    with quiet_stderr():
        runners.litert_interpreter(model).get_signature_runner()(**_trial_inputs(serve))
    return model


def _as_onnx(serve: Any) -> bytes:
    tf2onnx, runtime = (arguments.import_extra(name, "onnx") for name in ("tf2onnx", "onnxruntime"))
    with quiet_stderr():
        proto, _ = tf2onnx.convert.from_function(serve, serve.input_signature, opset=_ONNX_OPSET)
    model = proto.SerializeToString()
    session = runtime.InferenceSession(model, providers=["CPUExecutionProvider"])
    trial = _trial_inputs(serve)
    session.run(None, {given.name: trial[given.name] for given in session.get_inputs()})
    return model


def export_policy(policy: Any, filepath: PathLike, format: str) -> None:
    arguments.one_of(*FORMATS)("format", format)
    policy.require_built()
    if policy.is_customized("compute_actions"):
        raise ValueError(f"{type(policy).__name__} acts in Python, so it cannot be exported.")
    endpoints, path = _Endpoints(policy, format == "tf_saved_model"), Path(filepath).resolve()
    if format == "tf_saved_model":
        _write_saved_model(endpoints, path)
        return
    try:
        model = (_as_litert if format == "litert" else _as_onnx)(endpoints.flat(endpoints.specs))
    except ImportError:
        raise
    except Exception as error:
        raise ValueError(
            f"This policy does not run in {format} with built-in operators; "
            'format="tf_saved_model" '
            f"takes any model. The converter said: {error!s:.1500}"
        ) from error
    with replacing(path) as draft:
        draft.write_bytes(model)
