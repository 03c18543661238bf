"""Works out how an env was built, so that a fault's replay can build it again."""

import contextlib
import inspect
from pathlib import Path

from mujoco import mjx

from surefoot.core import trust
from surefoot.core.env import Env, without
from surefoot.core.nested import Settings
from surefoot.core.recipe import Recipe
from surefoot.upstream import envs


def recipe_of(env: Env) -> Recipe:
    """Says how to build the env again, and lists the user's wrappers, which cannot be rebuilt."""
    recipe: Recipe = {}
    skipped: list[str] = []
    layers = envs.layers(env)
    for layer in layers:
        for _ in range(vars(layer).get("surefoot_own_layers", 0)):  # Its recipe covers them.
            next(layers)
        if own := vars(layer).get("surefoot_recipe"):
            physics = _nested(recipe.get("physics", {}), own.get("physics", {}))
            wrappers = [*own.get("wrappers", []), *recipe.get("wrappers", [])]
            recipe |= own | ({"physics": physics} if physics else {})
            if wrappers:
                recipe["wrappers"] = wrappers
            if "env" in own:
                return recipe | {"unknown_wrappers": skipped, "impl": envs.impl_of(env)}
        elif not envs.is_builtin(layer):
            skipped.append(type(layer).__name__)
    base, model = envs.innermost(env), envs.model_of(env)
    source = None
    # Importing the main script to get at its class would start the training again.
    if type(base).__module__ != "__main__":
        with contextlib.suppress(TypeError, OSError):
            file = Path(inspect.getfile(type(base))).absolute()
            source = f"{file}:{type(base).__qualname__}"
            trust.note(file, type(base).__qualname__)  # This user is running it now.
    config = envs.config_of(env)
    return recipe | {
        "env": source,
        "impl": envs.impl_of(env) if isinstance(model, mjx.Model) else None,
        "overrides": without(config.to_dict(), {"impl"}) if hasattr(config, "to_dict") else {},
        "unknown_wrappers": skipped[:-1],
        "is_guess": True,
    }


def _nested(outer: Settings, inner: Settings) -> Settings:
    """The settings of one `TunePhysics` that acts as these two do, one around the other."""
    if "substeps" in outer and "substeps" in inner:
        outer = outer | {"substeps": outer["substeps"] * inner["substeps"]}
    return inner | outer
