"""Tic-tac-toe against a league of the learner's own past selves. Needs PettingZoo and pygame."""

from collections import Counter

from pettingzoo.classic import tictactoe_v3

import kerasrl_cb as rl

SEATS = ("player_1", "player_2")


class League(rl.DefaultCallbacks):
    def __init__(self, every):
        self.every, self.opponents = every, ["random"]

    def choose(self, agent_id, episode):
        """The episode's id is random, so it can pick both the seat and the opponent."""
        pick, seat = divmod(episode.episode_id, 2)
        # The latest few keep up the pressure, and the random player keeps the odd lines in play.
        pool = [*self.opponents[-2:], "random", "main"]
        return "main" if agent_id == SEATS[seat] else pool[pick % len(pool)]

    def on_train_result(self, *, algorithm, **kwargs):
        if algorithm.iteration % self.every == 0:
            self.opponents.append(f"past_{algorithm.iteration}")
            snapshot = algorithm.add_policy(self.opponents[-1], rl.PPO)
            snapshot.set_weights(algorithm.get_policy("main").get_weights())


def against_random(model, games, explore):
    """Shares of wins, draws and losses over both seats. An illegal move would end in "illegal"."""
    outcomes = Counter()

    def count(episode):
        rewards = {policy: reward for (_, policy), reward in episode.agent_rewards.items()}
        pair = rewards.get("main", 0), rewards.get("random", 0)
        outcomes[{(1, -1): "win", (0, 0): "draw", (-1, 1): "loss"}.get(pair, "illegal")] += 1

    for seats in (SEATS, SEATS[::-1]):
        model.set_policy_mapping_fn(dict(zip(seats, ("main", "random"), strict=True)))
        model.evaluate(
            tictactoe_v3.env,
            num_episodes=games // 2,
            explore=explore,
            callbacks={"on_episode_end": count},
        )
    return {name: outcomes[name] / games for name in ("win", "draw", "loss", "illegal")}


def main(
    epochs=20, steps_per_epoch=10_000, every=4, games=1000, explore=False, seed=0, verbose="auto"
):
    league = League(every)
    learner = rl.PPO(
        hidden_units=[128, 128],
        activation="relu",
        lr=1e-3,
        entropy_coeff=0.03,
        kl_coeff=0,
        seed=seed,
    )
    model = rl.MultiAgentPolicy(
        {"main": learner, "random": rl.RandomPolicy()},
        policy_mapping_fn=league.choose,
        policies_to_train=["main"],
    )
    model.fit(
        tictactoe_v3.env,
        epochs=epochs,
        steps_per_epoch=steps_per_epoch,
        callbacks=league,
        verbose=verbose,
    )
    return against_random(model, games, explore)


if __name__ == "__main__":
    print(main())
