"""Records a good policy, clones it from the recording, and lets a clone go on in the env."""

import tempfile

import kerasrl_cb as rl


def main(epochs=6, steps_per_epoch=10_000, episodes=20, explore=False, seed=0, verbose="auto"):
    expert, clone, student = rl.PPO(seed=seed), rl.BC(seed=seed), rl.PPO(seed=seed + 100)
    expert.fit("CartPole-v1", epochs=epochs, steps_per_epoch=steps_per_epoch, verbose=verbose)
    with tempfile.TemporaryDirectory() as folder:
        recorder = rl.callbacks.SampleRecorder(folder)
        expert.evaluate("CartPole-v1", num_episodes=episodes, explore=True, callbacks=recorder)
        for policy in (clone, student):
            policy.fit(rl.load_samples(folder), epochs=epochs, verbose=verbose)
    student.fit("CartPole-v1", steps_per_epoch=steps_per_epoch, verbose=verbose)
    policies = {"expert": expert, "clone": clone, "fine-tuned": student}
    return {
        name: policy.evaluate("CartPole-v1", num_episodes=50, explore=explore)[
            "episode_return_mean"
        ]
        for name, policy in policies.items()
    }


if __name__ == "__main__":
    print(main())
