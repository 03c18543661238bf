"""Brax saves its normalizer without the mode that says what `summed_variance` means."""

import jax
import numpy as np
from brax.training.acme.running_statistics import NormalizationMode, RunningStatisticsState


def in_mode_of(
    blank: RunningStatisticsState, saved: RunningStatisticsState
) -> RunningStatisticsState:
    """The same mean and spread, to be updated with the mode and the `std_eps` of `blank`."""
    count = 2.0**32 * float(saved.count.hi) + float(saved.count.lo)
    weight = count if blank.mode == NormalizationMode.WELFORD else 1

    def summed(std: np.ndarray) -> np.ndarray:
        return (weight * np.maximum(std.astype(float) ** 2 - saved.std_eps, 0)).astype(std.dtype)

    std_eps = np.asarray(blank.std_eps, np.result_type(saved.std_eps))
    return saved.replace(summed_variance=jax.tree.map(summed, saved.std), std_eps=std_eps)
