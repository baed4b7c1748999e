"""A training loop by hand, from `SampleCollector` and `learn_on_batch`."""

import gymnasium as gym

import kerasrl_cb as rl


def main(rounds=15, steps_per_round=2048):
    env = gym.make("CartPole-v1")
    policy = rl.PPO(observation_space=env.observation_space, action_space=env.action_space, seed=0)
    collector, episode = rl.SampleCollector({"main": policy}), 0
    collector.add_init_obs(episode, "cart", 0, "main", env.reset(seed=0)[0])
    for _ in range(rounds):
        while collector.total_env_steps() < steps_per_round:
            inputs = collector.get_inference_input_dict("main")
            actions, _, extra = policy.compute_actions_from_input_dict(inputs)
            observation, reward, terminated, truncated, _ = env.step(actions[0])
            values = {name: column[0] for name, column in extra.items()}
            values.update(
                actions=actions[0], rewards=reward, new_obs=observation, truncateds=truncated
            )
            collector.add_action_reward_next_obs(
                episode, "cart", 0, "main", terminated or truncated, values
            )
            if terminated or truncated:
                episode += 1
                collector.add_init_obs(episode, "cart", 0, "main", env.reset()[0])
        batch = collector.get_multi_agent_batch_and_reset()
        # Schedules and target networks follow this count.
        policy.on_global_var_update({"timestep": policy.timestep + batch.env_steps()})
        print(policy.timestep, "steps, loss", policy.learn_on_batch(batch["main"])["total_loss"])
    return policy.evaluate(env, num_episodes=30, explore=True)["episode_return_mean"]


if __name__ == "__main__":
    print(main())
