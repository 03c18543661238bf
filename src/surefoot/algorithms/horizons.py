"""What APG and SHAC share: both follow a gradient through a horizon of steps."""

from ml_collections import ConfigDict

from surefoot.config import sizes
from surefoot.config.schema import BELOW_ONE, COUNT, POSITIVE, Key
from surefoot.core.errors import SurefootError
from surefoot.core.nested import Settings

KEYS = {
    "horizon_length": Key(32, "Env steps that each gradient passes through.", COUNT),
    "adam_b": Key((0.7, 0.95), "Adam's two decay rates.", BELOW_ONE),
    "max_cotangent_norm": Key(None, "Bound each env's cotangent at every step.", POSITIVE, float),
    "remat": Key(False, "Recompute steps in the backward pass, to save memory."),
}


def wrap_options(config: ConfigDict) -> Settings:
    return {"max_cotangent_norm": config.max_cotangent_norm, "remat": config.remat}


def require_two_decay_rates(config: ConfigDict) -> None:
    if len(config.adam_b) != 2:
        raise SurefootError(f"adam_b must be two numbers; got {config.adam_b}.")


def require_whole_actions(config: ConfigDict) -> None:
    if config.horizon_length % config.action_repeat:
        nearest = sizes.nearest_multiple(config.horizon_length, config.action_repeat)
        raise SurefootError(
            f"action_repeat={config.action_repeat} must divide horizon_length="
            f"{config.horizon_length}. The nearest that works is horizon_length={nearest}."
        )
