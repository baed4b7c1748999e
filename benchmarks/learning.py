"""Trains every seed of every task, one per core, and writes a table and the curves.

python -m benchmarks.learning [TASK ...]
"""

import argparse
import statistics

from benchmarks.harness import ONE_THREAD, OUTPUTS, Results, on_all_cores, run_module, write_table
from benchmarks.learning_tasks import TASKS


def runs_of(results: Results, name: str) -> list[dict]:
    keys = (f"{name} {seed}" for seed in TASKS[name].seeds)
    return [results[key] for key in keys if key in results]


def shown(score: float) -> str:
    return f"{score:,.{2 if abs(score) < 10 else 0}f}".replace("-", "−")


def report(results: Results) -> None:
    from matplotlib.figure import Figure

    rows, curves = [], {}
    for name, task in TASKS.items():
        if runs := runs_of(results, name):
            scores = [run["score"] for run in runs]
            label = ", ".join([task.policy, *(f"`{k}={v}`" for k, v in task.settings.items())])
            env = task.env
            if task.reward_scale != 1.0:
                env += f", rewards × {task.reward_scale:,g}"
            elif not name.endswith("-without"):
                curves[f"{task.policy}: {env}"] = runs
            median, every = shown(statistics.median(scores)), "; ".join(map(shown, scores))
            rows.append([label, env, f"{task.steps:,}", f"**{median}**", task.target, every])
    write_table("learning", ["Policy", "Env", "Steps", "Median", "Target", "Every seed"], rows)

    height = -(-len(curves) // 4)
    figure = Figure(figsize=(13, 2.3 * height + 0.3), layout="constrained")
    for place, (title, runs) in enumerate(curves.items(), 1):
        axis = figure.add_subplot(height, 4, place)
        axis.set_title(title, fontsize=10)
        axis.ticklabel_format(axis="x", scilimits=(0, 3))
        for run in runs:
            axis.plot(run["steps"], run["returns"], color="C0", alpha=0.6)
    figure.supxlabel("environment steps")
    figure.supylabel("mean return of the last 100 training episodes")
    figure.savefig(OUTPUTS / "learning.png", dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"default: all of {', '.join(TASKS)}")
    parser.add_argument("--resume", action="store_true", help="keep the seeds already measured")
    options, results = parser.parse_args(), Results("learning")

    def train(name: str, seed: int) -> None:
        run = run_module("benchmarks.learning_run", name, seed, variables=ONE_THREAD)
        results[f"{name} {seed}"] = run
        print(f"{name}, seed {seed}: {run['score']:.1f}", flush=True)

    jobs = [(name, seed) for name in options.tasks or TASKS for seed in TASKS[name].seeds]
    on_all_cores(
        train, [job for job in jobs if not (options.resume and f"{job[0]} {job[1]}" in results)]
    )
    report(results)


if __name__ == "__main__":
    main()
