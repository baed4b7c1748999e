"""Writes this format version's folder in tests/saved. Every later version must still open it."""

import json
from pathlib import Path

import numpy as np

import kerasrl_cb as rl
from kerasrl_cb.utils.archive import FORMAT_VERSION
from tests.envs_with_known_answers import SCALAR, TWO, AnySpaces
from tests.support import fit, without_xla

SMALL = {
    "hidden_units": [2],
    "seed": 0,
    "rollout_fragment_length": 4,
    "normalize_observations": True,
}
REPLAY = {"learning_starts": 0, "replay_capacity": 8, "train_batch_size": 4}


def main():
    folder = Path(__file__).parent / "saved" / f"version-{FORMAT_VERSION}"
    folder.mkdir(parents=True)
    policies = {
        "PPO": rl.PPO(use_lstm=True, lstm_cell_size=2, **SMALL),
        "A2C": rl.A2C(**SMALL),
        "PG": rl.PG(**SMALL),
    }
    replayed = SMALL | REPLAY | {"layer_norm": True, "weight_averaging_steps": 2}
    policies |= {cls.__name__: cls(num_quantiles=2, **replayed) for cls in (rl.DQN, rl.SAC)}
    policies["TD3"] = rl.TD3(**replayed)
    for name, policy in policies.items():
        recorder = rl.callbacks.SampleRecorder(folder / "samples") if name == "A2C" else None
        fit(
            without_xla(policy),
            AnySpaces(SCALAR, TWO if name == "DQN" else SCALAR),
            recorder,
            steps_per_epoch=8,
        )
    policies["BC"] = rl.BC(**SMALL)
    policies["BC"].fit((np.eye(4)[:, :1], np.arange(4) % 2), verbose=0)

    model = rl.MultiAgentPolicy(policies, policies_to_train=["PPO"])
    model.save(folder / "policies.keras")
    with rl.Algorithm(model, None) as algorithm:
        algorithm.save(folder)
    extras = {
        name: policy.compute_single_action([1.0], explore=False)[2]
        for name, policy in policies.items()
    }
    expected = {name: extra["action_dist_inputs"].tolist() for name, extra in extras.items()}
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    main()
