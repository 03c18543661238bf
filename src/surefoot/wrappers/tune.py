"""Changes the physics settings of an env that has no option for them."""

import contextlib
from collections.abc import Iterator

import jax
import mujoco
from mujoco import mjx

from surefoot.core.env import Env, State, without
from surefoot.core.errors import SurefootError, require_choice, require_count
from surefoot.core.nested import Settings
from surefoot.upstream import envs, stepping
from surefoot.upstream.patching import replaced
from surefoot.wrappers.base import SingleEnvWrapper

INTEGRATORS = ("euler", "rk4", "implicitfast")


class TunePhysics(SingleEnvWrapper, builtin=True):
    """Overrides solver, integrator and buffer settings. None leaves the env's own.

    Args:
        env: a single env.
        iterations: solver iterations.
        ls_iterations: line-search iterations.
        integrator: "euler", "rk4" or "implicitfast".
        substeps: split each of the env's physics steps into this many shorter ones.
        naconmax: the size of Warp's contact buffer, which all envs on a device share.
        njmax: Warp's constraint rows for each env.
        num_envs: where neither the env nor `naconmax` sizes the contact buffer, size it for this
            many envs.
        largest_batch: the most envs on a device that these settings are used for. Advice after an
            overflow is for that many, also when a smaller batch overflowed.
    """

    def __init__(
        self,
        env: Env,
        *,
        iterations: int | None = None,
        ls_iterations: int | None = None,
        integrator: str | None = None,
        substeps: int | None = None,
        naconmax: int | None = None,
        njmax: int | None = None,
        num_envs: int | None = None,
        largest_batch: int | None = None,
    ) -> None:
        super().__init__(env)
        self._options = _given(iterations=iterations, ls_iterations=ls_iterations)
        self._buffers = _given(naconmax=naconmax, njmax=njmax)
        counts = self._options | self._buffers | _given(substeps=substeps)
        for name, value in (
            counts | _given(num_envs=num_envs, largest_batch=largest_batch)
        ).items():
            require_count(name, value, minimum=0 if name in self._buffers else 1)
        if integrator is not None:
            require_choice("integrator", integrator, INTEGRATORS)
            self._options["integrator"] = stepping.integrator_named(integrator)
        if not isinstance(envs.model_of(env), mjx.Model):
            raise SurefootError("Physics settings need an env with an `mjx_model` or a `sys`.")
        self._substeps, self._is_splitting = substeps or 1, False
        self._num_envs = num_envs
        self.largest_batch = largest_batch or getattr(env, "largest_batch", None)
        self.surefoot_spec = {"physics": counts | _given(integrator=integrator)}

    def reset(self, rng: jax.Array) -> State:
        with self._tuned():
            return super().reset(rng)

    def step(self, state: State, action: jax.Array) -> State:
        with self._tuned(), stepping.noting_models(self._require_applied):
            return super().step(state, action)

    @contextlib.contextmanager
    def _tuned(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._options:
                model = envs.model_of(self.env)
                tuned = model.replace(opt=model.opt.replace(**self._options))
                stack.enter_context(envs.using_model(self.env, tuned))
                for inner in envs.layers(self.env):  # The outermost setting wins.
                    if isinstance(inner, TunePhysics):
                        rest = without(inner._options, self._options)
                        stack.enter_context(replaced(inner, "_options", rest))
            if self._substeps > 1:
                stack.enter_context(stepping.around("step", self._split_step))
            if self._traits.uses_warp:
                stack.enter_context(stepping.around("make_warp_data", self._make_data))
            yield

    def _split_step(self, step: stepping.PhysicsFn, model: mjx.Model, data: mjx.Data) -> mjx.Data:
        model = model.tree_replace({"opt.timestep": model.opt.timestep / self._substeps})
        with replaced(self, "_is_splitting", True):
            return jax.lax.scan(lambda d, _: (step(model, d), None), data, length=self._substeps)[0]

    def _require_applied(self, model: mjx.Model) -> None:
        """Of each model that is stepped."""
        if self._substeps > 1 and not self._is_splitting:
            raise SurefootError(
                "substeps takes the place of `mjx.step`, which this env does not look up as it "
                "steps. Call it as mjx.step(model, data), and neither import nor store it by name."
            )
        for name in (x for x, value in self._options.items() if getattr(model.opt, x) != value):
            raise SurefootError(
                f"{name} cannot reach the physics, because the env steps a model that it stored "
                "elsewhere or changes itself. Read `self.mjx_model` in every step."
            )

    def _make_data(
        self,
        make: stepping.PhysicsFn,
        model: mujoco.MjModel,
        device: object,
        naconmax: int | None,
        naccdmax: int | None,
        njmax: int | None,
        *others: object,
    ) -> mjx.Data:
        if naconmax is None and self._num_envs:
            naconmax = self._num_envs * stepping.default_contacts_per_world(model)
        naconmax, njmax = self._buffers.get("naconmax", naconmax), self._buffers.get("njmax", njmax)
        if naccdmax and "naconmax" in self._buffers:  # It may not be the larger.
            naccdmax = naconmax
        return make(model, device, naconmax, naccdmax, njmax, *others)


def _given(**values: int | str | None) -> Settings:
    return {name: value for name, value in values.items() if value is not None}
