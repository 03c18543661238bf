"""What ten times the envs does to the time and memory of each, with and without `wrap`."""

import harness
import overhead

FACTOR = 10
VARIANTS = (overhead.BARE, overhead.STEP)


def run(rounds: int, num_envs: int | None) -> list[harness.Table]:
    case = overhead.CASES["cartpole"]
    few = num_envs or overhead.num_envs_of(case)
    runners = {}
    for size in (few, FACTOR * few):
        env = overhead.load(case, "jax", size)
        for variant in VARIANTS:
            runners[f"{variant} {size}"] = overhead.Runner(variant, env, case, size)
    times = overhead.episode_times(runners, case, rounds)

    rows = []
    for variant in VARIANTS:
        small, large = f"{variant} {few}", f"{variant} {FACTOR * few}"
        memory = runners[large].unroll.peak_bytes / runners[small].unroll.peak_bytes
        time = times[large] / times[small]
        rows.append([variant, harness.spread(time / FACTOR), f"{memory / FACTOR:.2f}"])
    title = f"The cost of one cartpole among {FACTOR * few:,}, over that of one among {few:,}:"
    return [harness.Table(title, ["", "Time", "Peak memory"], rows)]
