"""What a report varies: how far training went, and a model for each trial."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from mujoco import mjx

from surefoot.core.env import Env
from surefoot.core.trees import PyTree, named_leaves
from surefoot.physics.randomization import Randomizer, with_parameters
from surefoot.policy.remote import Remote
from surefoot.train import environments
from surefoot.upstream import envs

Range = tuple[float, float]
MORE_LATENCY = 4  # The steps that the sweep goes past training.
_SLIDING = {"geom_friction": np.s_[:, :1], "pair_friction": np.s_[:, :2]}
_OF_A_BODY = ("body_mass", "body_inertia")


class Variation:
    """Of one env, under its config's randomizer.

    Attributes:
        nominal: the env's own model, or the nearest to it that the randomizer draws. If its ranges
            are `stated` for this report, it is the middle of them.
        ranges: of the friction, as a factor, and of the payload, as a share of the trunk's mass.
            That of terrain is of its steps' height.
    """

    def __init__(self, env: Env, config: ConfigDict, remote: Remote, stated: bool = False) -> None:
        self._own = self.nominal = envs.model_of(env)
        welds = remote.model.body_weldid
        self._trunk = ((welds == welds[remote.base]) * remote.model.body_mass).argmax()
        own, draws = named_leaves(self._own, "."), {}
        if randomize := environments.task_options(config).get("randomization_fn"):
            randomizer = Randomizer(randomize, env, per_episode=True, recompute=False)
            draws = jax.device_get(randomizer.draw(jax.random.split(jax.random.PRNGKey(0), 1024)))
            aims = {k: np.median(x, axis=0) for k, x in draws.items()} if stated else own
            nearest = {k: jnp.clip(aims[k], x.min(axis=0), x.max(axis=0)) for k, x in draws.items()}
            self.nominal = with_parameters(randomizer.template.model, nearest)

        factors: list[float] = []
        for name in draws.keys() & _SLIDING.keys():
            drawn, in_model = draws[name][..., 0], np.asarray(own[name])[:, 0]
            varies = (drawn != in_model).any(axis=0) & (in_model > 0)
            factors += (drawn[:, varies] / in_model[varies]).ravel().tolist()
        masses = draws.get("body_mass", own["body_mass"][None])[:, self._trunk]
        payloads = np.asarray(masses / own["body_mass"][self._trunk]) - 1
        self.ranges = {"friction": span(factors or [1.0]), "payload": span(payloads.tolist())}
        self.ranges["terrain"] = (0, remote.terrain.step_height if remote.terrain else 0)

    def batched(self, frictions: np.ndarray, payloads: np.ndarray) -> tuple[mjx.Model, PyTree]:
        """What a randomizer returns. A trial whose value is NaN keeps the nominal one."""
        fields = {}
        for name, place in (_SLIDING | dict.fromkeys(_OF_A_BODY, self._trunk)).items():
            factors = frictions if name in _SLIDING else 1 + payloads
            values = np.repeat(np.asarray(getattr(self.nominal, name))[None], len(factors), axis=0)
            in_model = np.asarray(getattr(self._own, name))[place]
            for trial in np.flatnonzero(~np.isnan(factors)):
                values[trial][place] = factors[trial] * in_model
            if values.size:
                fields[name] = values
        in_axes = jax.tree.map(lambda _: None, self.nominal).tree_replace(dict.fromkeys(fields, 0))
        return self.nominal.tree_replace(fields), in_axes


def swept_values(trained: dict[str, Range]) -> dict[str, list[float]]:
    """The ends of each range of training, and values well past it."""
    least_grip, most_grip = trained["friction"]
    heaviest, latest = max(trained["payload"][1], 0), trained["latency"][1]
    hardest = trained["push"][1] or 0.5
    others = {
        "friction": [1, 2 * most_grip, *(least_grip / x for x in (2, 4, 8))],
        "payload": [0, *(heaviest + x for x in (0.25, 0.5, 1, 2))],
        "latency": [0, *(latest + x for x in range(1, MORE_LATENCY + 1))],
        "push": [0, *(hardest * x for x in (1, 1.5, 2, 3, 5))],
    }
    return {k: sorted({round(x, 3) for x in (*trained[k], *more)}) for k, more in others.items()}


def span(values: Sequence[float]) -> Range:
    return round(min(values), 2) + 0, round(max(values), 2) + 0  # And not -0.0.
