"""Some arguments of Brax's `train` undo, or never reach, what an env was wrapped for."""

import warnings
from collections.abc import Sequence

from surefoot.core.errors import SurefootWarning
from surefoot.upstream import callers


def warn_of_conflicts(keep: Sequence[str], is_randomized: bool, wants_unrolls: bool) -> None:
    given = callers.trainer_arguments()
    if keep and given.get("num_resets_per_eval"):
        warn(
            f"num_resets_per_eval={given['num_resets_per_eval']} starts every env anew, and "
            f"with it the kept {', '.join(map(repr, keep))}. Pass num_resets_per_eval=0: "
            "every episode already starts fresh."
        )
    if given.get("randomization_fn") and not (given.get("wrap_env", True) or is_randomized):
        warn(
            "Brax ignores randomization_fn for an env that is already wrapped, so nothing is "
            "randomized. Pass it to surefoot.staggered or surefoot.wrap instead."
        )
    if wants_unrolls and given and "unroll_length" not in given:
        warn(
            'This trainer does not collect in unrolls, as PPO does, so with refill="unroll" its '
            'starts are still made in the step. Pass refill="auto".'
        )


def warn(message: str) -> None:
    warnings.warn(message, SurefootWarning, stacklevel=1)
