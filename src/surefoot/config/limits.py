"""The largest config that is read, and the limits that hold for a key in every algorithm."""

from collections.abc import Mapping

from ml_collections import ConfigDict

from surefoot.core.errors import SurefootError

MAX_BYTES, MAX_KEYS, MAX_DEPTH = 2**24, 50_000, 64
MAX_COUNT = 2**24  # An episode's steps are counted in float32, which stops here.
_INT32 = 2**31 - 1

_COUNTS = (
    *("num_envs", "num_eval_envs", "episode_length", "action_repeat", "faults.history"),
    *("batch_size", "num_minibatches", "unroll_length", "horizon_length"),
    *("num_updates_per_batch", "grad_updates_per_step", "critic_steps"),
    *("num_steps_per_env", "num_learning_epochs", "num_mini_batches"),
    *(f"physics.{name}" for name in ("iterations", "ls_iterations", "substeps", "njmax")),
    *(f"network_factory.{whose}hidden_layer_sizes" for whose in ("", "policy_", "value_")),
    "network_factory.num_quantiles",
)
_LARGE_COUNTS = (
    *("train_episode_length", "faults.inject.within", "physics.naconmax"),
    *("min_replay_size", "max_replay_size"),
)
MAXIMA = (
    dict.fromkeys(_COUNTS, MAX_COUNT) | dict.fromkeys(_LARGE_COUNTS, _INT32) | {"schedule_decay": 1}
)
# At zero nothing is learned, and below it the opposite of what evaluation scores.
ABOVE_ZERO = ("reward_scaling", "tau")


def require_within(name: str, value: float, subject: str) -> None:
    """`subject` is what the message calls the value of the key `name`."""
    if name in ABOVE_ZERO and value <= 0:
        raise SurefootError(f"{subject} must be above zero; got {value!r}.")
    if name in MAXIMA and value > MAXIMA[name]:
        raise SurefootError(
            f"{subject} must be at most {MAXIMA[name]:,}, the limit; got {value:,}."
        )


def require_small(settings: object, source: str = "The config") -> None:
    """Comes before any walk that recurses. It also ends on a dict that holds itself."""
    keys, pending = 0, [(settings, 0)]
    while pending:
        value, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise too_deep(source)
        if isinstance(value, Mapping | ConfigDict):
            keys += len(value)
            if keys > MAX_KEYS:
                raise SurefootError(
                    f"{source} has more than {MAX_KEYS:,} keys, which is the limit. Keep large "
                    "data in a file that the env reads."
                )
            pending += [(x, depth + 1 + str(key).count(".")) for key, x in value.items()]
        elif isinstance(value, list | tuple):
            pending += [(x, depth + 1) for x in value]


def too_deep(source: str) -> SurefootError:
    return SurefootError(f"{source} is nested more than {MAX_DEPTH} deep, which is the limit.")
