"""Each agent acts on its own observation, while the critic sees everyone's. Needs mpe2."""

import keras
import numpy as np
from mpe2 import simple_spread_v4

import kerasrl_cb as rl

NUM_AGENTS = 3


class CentralizedPPO(rl.PPO):
    def build_networks(self):
        super().build_networks()
        size = NUM_AGENTS * self.observation_space.shape[0]
        layers = [
            keras.layers.Dense(128, "tanh"),
            keras.layers.Dense(128, "tanh"),
            keras.layers.Dense(1),
        ]
        self.central_critic = keras.Sequential([keras.Input((size,)), *layers])

    def postprocess_trajectory(self, batch, other_agent_batches=None, episode=None):
        team = [batch, *(other for _, other in other_agent_batches.values())]
        batch["team_obs"] = np.concatenate([rows["obs"] for rows in team], axis=1)
        last = np.concatenate([rows["new_obs"][-1:] for rows in team], axis=1)
        scaled = self.central_critic.predict_on_batch(np.concatenate([batch["team_obs"], last]))
        values = self.reward_moments.denormalize(scaled[:, 0]).numpy()
        batch["vf_preds"] = values[:-1]
        return rl.compute_advantages(
            batch, values[-1], self.config["gamma"], self.config["lambda_"]
        )

    def value_loss(self, batch):
        targets = self.reward_moments.normalize(batch["value_targets"])
        return batch.mean((self.central_critic(batch["team_obs"])[:, 0] - targets) ** 2)


def main(epochs=20, steps_per_epoch=10_000):
    policy = CentralizedPPO(rollout_fragment_length=250, minibatch_size=500, num_sgd_iter=4, seed=0)
    history = policy.fit(
        simple_spread_v4.parallel_env, epochs=epochs, steps_per_epoch=steps_per_epoch
    )
    return {key: history.history[key][-1] for key in ("episode_return_mean", "vf_explained_var")}


if __name__ == "__main__":
    print(main())
