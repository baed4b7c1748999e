"""Exports one policy in all three formats, and runs each. Needs the `onnx` extra."""

from pathlib import Path

import numpy as np
import onnxruntime
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import kerasrl_cb as rl


def main(epochs=3, steps_per_epoch=10_000, folder=Path("outputs")):
    policy = rl.PPO(gamma=0.9, lr=2e-3, seed=0)
    history = policy.fit("Pendulum-v1", epochs=epochs, steps_per_epoch=steps_per_epoch)
    # TensorFlow Serving looks for numbered versions in a model's folder.
    policy.export(folder / "pendulum" / "1")
    policy.export(folder / "pendulum.tflite", format="litert")
    policy.export(folder / "pendulum.onnx", format="onnx")

    inputs = {"observations": np.float32([[1.0, 0.0, 0.5], [0.0, -1.0, 2.0]])}
    saved_model = tf.saved_model.load(folder / "pendulum" / "1")
    actions = [
        saved_model.signatures["serving_default"](**inputs)["actions"].numpy(),
        Interpreter(folder / "pendulum.tflite").get_signature_runner()(**inputs)["actions"],
        onnxruntime.InferenceSession(folder / "pendulum.onnx").run(["actions"], inputs)[0],
    ]
    difference = float(np.abs(actions - policy.predict(inputs["observations"])).max())
    print("Largest difference from the policy's own actions:", difference)
    return {"training": history.history["episode_return_mean"][-1], "difference": difference}


if __name__ == "__main__":
    main()
