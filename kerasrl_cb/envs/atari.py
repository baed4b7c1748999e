"""Atari games with the standard preprocessing."""

import gymnasium as gym
from gymnasium.vector import VectorEnv

from kerasrl_cb.utils import arguments

_ENTRY_POINT = "ale_py.env:AtariEnv"


def make_atari(id: str, num_envs: int = 8, **options: object) -> VectorEnv:
    """ALE's vector env: four grey 84×84 frames, each four game frames on, after random no-ops.

    Rewards are not clipped and a lost life is no end, so the logs show the game's own score. Sticky
    actions follow the id: a quarter in "ALE/Pong-v5", and none in "PongNoFrameskip-v4".

    ```python
    rl.PPO().fit(lambda: rl.make_atari("ALE/Pong-v5"), max_steps=10_000_000)
    ```

    Args:
        options: for `ale_py.vector_env.AtariVectorEnv`.
    """
    vector_env = arguments.import_extra("ale_py.vector_env", "atari")
    spec = gym.spec(id.rpartition(":")[2])
    if spec.entry_point != _ENTRY_POINT:
        raise ValueError(f'{id!r} is not an Atari game. Pass an id such as "ALE/Pong-v5".')
    standard = {
        "repeat_action_probability": spec.kwargs["repeat_action_probability"],
        "reward_clipping": False,
    }
    count = arguments.positive_count("num_envs", num_envs)
    return vector_env.AtariVectorEnv(spec.kwargs["game"], count, **standard | options)


def refuse_raw_frames(env: gym.Env) -> None:
    """For an env that was made from an id alone."""
    spec = env.unwrapped.spec
    if spec and spec.entry_point == _ENTRY_POINT and len(env.observation_space.shape or ()) > 1:
        env.close()
        raise ValueError(
            f"{spec.id} shows single, full-size frames, in which nothing is seen to move. Pass "
            f"`lambda: rl.make_atari({spec.id!r})`, or for these frames `lambda: gym.make(...)`."
        )
