"""How a wrapper declares the entries that it adds to `state.info`."""

import dataclasses
import enum


class Lifetime(enum.Enum):
    """What an entry describes, which decides what a reset does to it."""

    STEP = "step"  # The step that ended. A reset leaves it, so that the learner sees that step.
    EPISODE = "episode"  # The running episode. A reset replaces it, like the env's own entries.
    ENV = "env"  # The env, across its episodes. A reset leaves it.


@dataclasses.dataclass(frozen=True)
class InfoKey:
    """One entry of `state.info`.

    Only an episode's entries are checked for NaN, rolled back after a fault and put in its record.

    Attributes:
        name: its key.
        lifetime: how long a value holds.
        restarts_at_zero: a step's entry that the next step reads, and so must find at 0 after a
            reset.
        identifies_start: it says how the episode's start was made. Fault records hold it whatever
            its lifetime, and it stays with a bad start when a healthy one stands in.
        holds_observations: its floats are held to the bound of observations, and count as those.
    """

    name: str
    lifetime: Lifetime
    restarts_at_zero: bool = False
    identifies_start: bool = False
    holds_observations: bool = False


# The env's own, if it has one, for Brax's `bootstrap_on_timeout`.
TIME_OUT = InfoKey("time_out", Lifetime.STEP, restarts_at_zero=True)
# Brax's trainers give these their meaning, whether `Episode` or Brax's own wrapper sets them.
BRAX_KEYS = (
    InfoKey("steps", Lifetime.STEP, restarts_at_zero=True),
    InfoKey("truncation", Lifetime.STEP),
    InfoKey("episode_done", Lifetime.STEP),
    InfoKey("episode_metrics", Lifetime.STEP),
    TIME_OUT,
)
