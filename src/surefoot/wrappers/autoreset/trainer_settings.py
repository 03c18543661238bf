"""Some arguments of Brax's `train` never reach an env that is already wrapped."""

import warnings

from surefoot.core.errors import SurefootError, SurefootWarning
from surefoot.upstream import callers


def check(is_randomized: bool, wants_unrolls: bool) -> None:
    given = callers.trainer_arguments()
    if given.get("randomization_fn") and not (given.get("wrap_env", True) or is_randomized):
        raise SurefootError(
            "Brax ignores randomization_fn for an env that is already wrapped, so nothing would be "
            "randomized. Pass it to surefoot.wrap instead."
        )
    if wants_unrolls and "env" in given and "unroll_length" not in given:
        warn(
            'This trainer does not collect in unrolls, as PPO does, so with refill="unroll" its '
            'starts are still made in the step. Pass refill="auto".'
        )


def warn(message: str) -> None:
    warnings.warn(message, SurefootWarning, stacklevel=1)
