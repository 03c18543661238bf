"""Drift, faults, time and memory of each precision policy, on the closed-loop linkage."""

import harness
import jax
import numpy as np

import surefoot
from surefoot.diagnose import precisions

STEPS = 250


def run(rounds: int, num_envs: int | None) -> None:
    num_envs = num_envs or (4096 if jax.default_backend() == "gpu" else 64)
    results = precisions.compare(surefoot.envs.load("Linkage", "jax"), num_envs, STEPS, rounds)
    base = next(result for result in results if result.policy == "float32")
    harness.print_table(
        f"Precision on Linkage: {num_envs} envs, {STEPS} steps of random actions",
        [
            *(
                "Policy",
                "Arithmetic",
                f"Drift at step {precisions.DRIFT_STEPS}",
                "Drift at the end",
            ),
            *("Envs with a fault", "Time over float32", "Peak memory, MB"),
        ],
        [
            [
                *(
                    x.policy,
                    x.label,
                    f"{x.drift:.1e}",
                    f"{x.final_drift:.1e}",
                    f"{x.fault_rate:.1%}",
                ),
                harness.spread(np.divide(x.seconds, base.seconds)) if x.seconds else "-",
                f"{x.peak_bytes / 1e6:.1f}",
            ]
            for x in results
        ],
    )


def real_and_emulated(num_envs: int) -> list[harness.Table]:
    """Whether the emulation that `surefoot check` uses on a CPU drifts as TF32 hardware does."""
    env = surefoot.envs.load("Linkage", "jax")
    real, emulated = (
        precisions.compare(env, num_envs, STEPS, rounds=0, always_emulates=x) for x in (False, True)
    )
    rows = [
        [x.label, f"{x.drift:.1e}", f"{x.final_drift:.1e}", f"{x.fault_rate:.1%}"]
        for x in (real[0], emulated[0], real[1])
    ]
    header = ["", f"At step {precisions.DRIFT_STEPS}", f"At step {STEPS}", "Envs with a fault"]
    return [harness.Table(f"Drift from float64 on {num_envs:,} linkages:", header, rows)]
