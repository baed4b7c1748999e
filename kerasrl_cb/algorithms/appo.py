"""Asynchronous PPO, with a proximal policy apart from the sampling one (Hilton et al., 2022)."""

import keras

from kerasrl_cb.algorithms.ppo import PPO


@keras.saving.register_keras_serializable("kerasrl_cb")
class APPO(PPO):
    """PPO that learns while the next rows are sampled. It serves every space.

    V-trace corrects for the sampler's older weights. The clip and the KL are then measured from the
    policy at the round's start.

    ```python
    rl.APPO(seed=0).fit("CartPole-v1", epochs=10)
    ```

    Attributes:
        samples_ahead: gives an on-policy algorithm with a critic `max_policy_lag`, and V-trace.
    """

    samples_ahead = True
