"""An LSTM recovers the velocities that this CartPole hides."""

import gymnasium as gym

import kerasrl_cb as rl


def cartpole_without_velocities():
    env = gym.make("CartPole-v1")
    space = gym.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda observation: observation[::2], space)


def main(epochs=15, steps_per_epoch=10_000):
    policy = rl.PPO(use_lstm=True, seed=0)
    history = policy.fit(
        cartpole_without_velocities, epochs=epochs, steps_per_epoch=steps_per_epoch
    )

    env, state = cartpole_without_velocities(), policy.get_initial_state()
    observation, _ = env.reset(seed=0)
    total, over = 0.0, False
    while not over:
        action, state, _ = policy.compute_single_action(observation, state, explore=False)
        observation, reward, terminated, truncated, _ = env.step(action)
        total, over = total + reward, terminated or truncated
    return {"training": history.history["episode_return_mean"][-1], "played": total}


if __name__ == "__main__":
    print(main())
