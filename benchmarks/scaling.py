"""What ten times the envs does to the time and memory of each, with and without `wrap`."""

import harness
import overhead

FACTOR = 10
VARIANTS = (overhead.BARE, "Surefoot")


def run(impl: str, rounds: int, num_envs: int | None) -> None:
    case, few = overhead.sized(overhead.CASES["cartpole"], num_envs)
    runners = {}
    for size in (few, FACTOR * few):
        env = overhead.load(case, impl, size)
        for variant in VARIANTS:
            runners[f"{variant} {size}"] = overhead.runner_for(variant, env, case, size)
    for runner in runners.values():
        runner.start()
    calls = harness.interleaved({k: r.time_call for k, r in runners.items()}, rounds * case.calls)
    times = {name: x.reshape(rounds, case.calls).sum(axis=1) for name, x in calls.items()}

    rows = []
    for variant in VARIANTS:
        small, large = f"{variant} {few}", f"{variant} {FACTOR * few}"
        memory = runners[large].rollout.peak_bytes / runners[small].rollout.peak_bytes
        time = times[large] / times[small]
        rows.append([variant, harness.spread(time / FACTOR), f"{memory / FACTOR:.3f}"])
    harness.print_table(
        f"{case.env} on {impl}: the cost of one env among {FACTOR * few}, over one among {few}",
        ["", "Time", "Peak memory"],
        rows,
    )
