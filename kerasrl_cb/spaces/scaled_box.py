"""`ScaledBox`: continuous actions whose size is known, but whose bounds are not."""

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike


class ScaledBox(spaces.Box):
    """An unbounded Box. A network's output x stands for the action `center + radius * x`.

    Bounds taken from recorded actions would scale them too, but a policy that goes on in an env
    could then never leave the range of its data.
    """

    def __init__(self, center: ArrayLike, radius: ArrayLike) -> None:
        self.center, self.radius = np.asarray(center, float), np.asarray(radius, float)
        super().__init__(-np.inf, np.inf, self.center.shape, np.float32)
