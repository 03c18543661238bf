"""A legged env's mirror, tried on its physics, its observation terms and its rewards."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from mujoco import mjx

from surefoot.core.env import Info
from surefoot.core.errors import SurefootError, one_line, require_choice
from surefoot.core.mirror import CheckedMirror, Mirror, Reflection
from surefoot.core.terms import ObservationTerm
from surefoot.core.trees import PyTree
from surefoot.envs import scene
from surefoot.upstream import mjx_fields

if TYPE_CHECKING:
    from surefoot.envs.legged import Legged

Pairs = dict[str, np.ndarray]  # The first axis has the trials, and then their mirror images.
# Of a term's gaps. Contacts leave up to 0.35 and 0.8 in symmetric robots. A value in the wrong
# place gives about 1.1, and one with the wrong sign 1.6.
_MEAN_GAP, _LARGEST_GAP = 0.5, 1.0


def checked_mirror(env: "Legged", reward_weights: Mapping[str, float]) -> CheckedMirror:
    terms = {x.name: x for listed in env.observation_terms.values() for x in listed}
    declared = {k: _declared(x, env.reflections) for k, x in terms.items() if x.mirror is not None}
    mirror = Mirror(env.reflections["joints"], declared)
    if unlike := next(_unlike_servos(env, mirror.action), None):
        return CheckedMirror(mirror, False, unlike)
    try:
        readings, rewards = _trials(env, mirror)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        # It may read what only its backend fills. A fault of its own shows again in training.
        return CheckedMirror(mirror, False, f"the env cannot be checked: {one_line(error)}")

    gaps = {}
    for name, reflection in declared.items():
        trials, images = readings[name].reshape(*readings[name].shape[:2], -1) - terms[name].offset
        gaps[name] = scene.relative_gaps(reflection.of(trials), images)
    for name, pair in rewards.items():
        gaps[f"the reward {name}"] = scene.relative_gaps(*reward_weights.get(name, 0) * pair)
    for name, gap in gaps.items():
        if gap.mean() > _MEAN_GAP or gap.max() > _LARGEST_GAP:
            return CheckedMirror(mirror, False, f"mirrored motions differ in {name}")

    trials, images = readings["joint_position"] - env.default_pose
    gap = np.abs(mirror.action.of(trials) - images).mean()
    swapped = sum(i != other for i, other in enumerate(mirror.action.order))
    finding = f"{swapped // 2} pairs of joints, whose mirrored motions differ by {gap:.1g} rad"
    return CheckedMirror(mirror, True, finding)


def _declared(term: ObservationTerm, known: dict[str, Reflection]) -> Reflection:
    subject, stated = f"The mirror of the observation term {term.name!r}", term.mirror
    if isinstance(stated, str):
        require_choice(subject, stated, known)
        stated = known[stated]
    table = np.array(stated, object)  # Signs, or an order above them.
    if table.shape == (term.size,):
        table = np.stack([np.arange(term.size), table])
    probe = np.arange(1, term.size + 1)
    if table.shape == (2, term.size) and set(table[0]) == set(probe - 1):
        reflection = Reflection([int(x) for x in table[0]], [float(x) for x in table[1]])
        if (reflection.of(reflection.of(probe)) == probe).all():
            return reflection
    raise SurefootError(
        f"{subject} must fit its {term.size} values, and give them back when it is applied twice; "
        f"got {term.mirror!r}."
    )


def _unlike_servos(env: "Legged", joints: Reflection) -> Iterator[str]:
    servos = env.robot.driven
    settings = {
        "kp": [x.kp for x in servos],
        "torque_limit": [np.ptp(x.torque_range) for x in servos],
        "action_scale": env.targets(np.ones(len(servos))) - env.default_pose,
    }
    for name, values in settings.items():
        for i, other in enumerate(joints.order):
            if values[i] > 1.2 * values[other]:
                yield f"{servos[i].name} and {servos[other].name} differ in their {name}"


def _trials(env: "Legged", mirror: Mirror) -> tuple[Pairs, Pairs]:
    """The readings and the reward terms, a moment after some random actions."""
    actions = scene.random_actions(env.robot)
    actions = np.stack([actions, mirror.action.of(actions)])
    ends = [
        scene.response(env.robot, env.mj_model, env.targets(x)) for x in np.concatenate(actions)
    ]
    times = np.linspace(0, 10, actions.shape[1])
    data = mjx_fields.stacked(ends, actions.shape[:2])
    data = data.replace(time=np.stack([times, times + env.mirror_delay]))

    def reflected(name: str, entry: jax.Array) -> jax.Array:
        """An entry of `info` that is a term too, as a command is."""
        if name not in mirror.terms or entry.size != len(times) * len(mirror.terms[name].order):
            return entry
        return mirror.terms[name].of(entry.reshape(len(times), -1)).reshape(entry.shape)

    def trial(data: mjx.Data, action: jax.Array, info: Info) -> PyTree:
        readings = env.readings(data, info | {"last_action": action / 2})
        return readings, env.reward_terms(data, readings, action)

    @jax.jit
    def every_trial(data: mjx.Data, actions: jax.Array, keys: jax.Array) -> PyTree:
        info = jax.vmap(env.first_info)(keys) | {"rng": keys}
        info |= jax.tree.map(jnp.zeros_like, jax.vmap(env.ground.first_info)(keys))  # Flat.
        image = {name: reflected(name, x) for name, x in info.items()}
        infos = jax.tree.map(lambda *pair: jnp.stack(pair), info, image)
        return jax.vmap(jax.vmap(trial))(data, actions, infos)

    keys = np.arange(2 * len(times), dtype=np.uint32).reshape(-1, 2)
    return jax.device_get(every_trial(data, actions, keys))
