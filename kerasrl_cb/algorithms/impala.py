"""IMPALA (Espeholt et al., 2018)."""

import keras

from kerasrl_cb.algorithms.a2c import A2C


@keras.saving.register_keras_serializable("kerasrl_cb")
class IMPALA(A2C):
    """One policy-gradient update per round, on V-trace, while the next rows are sampled.

    It serves every space.

    ```python
    rl.IMPALA(seed=0).fit("CartPole-v1", epochs=30)
    ```
    """

    samples_ahead = True
    settings = {"entropy_coeff": 0.01}
