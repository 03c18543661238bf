"""Differentiates MJX's constraint solve through its solution, not through its loop.

At the solution, `r = M qacc - qfrc_smooth - qfrc_constraint` is zero whatever the inputs are. So a
change `dr` that the inputs cause is met by `dqacc = -H^-1 dr`, where `H` is the Jacobian of `r` in
`qacc`: the Hessian of the solver's convex cost. That is one linear solve at any iteration count.
"""

import functools
from collections.abc import Callable

import jax
from jax.custom_derivatives import SymbolicZero
from mujoco import mjx

from surefoot.core.errors import SurefootError
from surefoot.core.trees import PyTree
from surefoot.physics import corrections, singularities
from surefoot.physics.singularities import with_derivative_of
from surefoot.upstream import mjx_fields, solver, xla


def step(model: mjx.Model, data: mjx.Data) -> mjx.Data:
    """`mjx.step`, with the same values, and differentiable at any solver setting.

    The derivative is that of the exact solution, so it is approximate where the solver has not
    converged.
    """
    require_differentiable(model)
    with implicit_gradients(), corrections.applied():
        return mjx.step(mjx_fields.castable(model), data)


def require_differentiable(model: PyTree) -> None:
    if not isinstance(model, mjx.Model):
        return
    if model.impl != mjx.Impl.JAX:
        raise SurefootError(
            f'The {model.impl.value.title()} backend has no gradients. Use impl="jax".'
        )
    if solver.has_capstan_friction(model):
        raise SurefootError(
            "Capstan friction on tendons cannot be differentiated. Remove the friction from the "
            "tendons' bends; a tendon's `frictionloss` is supported."
        )


def _solve(stock_solve: Callable[..., mjx.Data], model: mjx.Model, data: mjx.Data) -> mjx.Data:
    require_differentiable(model)
    solved = stock_solve(*jax.lax.stop_gradient((model, data)))
    # JAX traces the rule later, when the caller's precision block may have closed.
    precision = xla.jax_option("default_matmul_precision")
    solution = _as_solution(precision, solver.solution_of(solved), (model, data))
    return solver.with_solution(data, solution)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_solution(precision: str | None, solution: PyTree, problem: PyTree) -> PyTree:
    return solution


def _solution_jvp(precision: str | None, primals: PyTree, tangents: PyTree) -> PyTree:
    solution = _as_solution(precision, *primals)  # Through the rule again, for higher derivatives.
    qacc = solution[0]
    leaves, structure = jax.tree.flatten(primals[1])
    changes = dict(enumerate(jax.tree.leaves(tangents[1])))
    changes = {i: t for i, t in changes.items() if not isinstance(t, SymbolicZero)}

    def forces_of_inputs(varied: dict[int, jax.Array]) -> PyTree:
        merged = [varied.get(i, x) for i, x in enumerate(leaves)]
        model, data = jax.tree.unflatten(structure, merged)
        return solver.forces_at(model, data, qacc)

    with jax.default_matmul_precision(precision):
        inputs = {i: leaves[i] for i in changes}
        _, (d_inertial, d_constraint, d_efc) = jax.jvp(forces_of_inputs, (inputs,), (changes,))
        forces_of_qacc = functools.partial(solver.forces_at, *primals[1])
        mass, stiffness, efc_jacobian = jax.jacfwd(forces_of_qacc)(qacc)
        factor = jax.scipy.linalg.cho_factor(mass - stiffness)
        d_qacc = jax.scipy.linalg.cho_solve(factor, d_constraint - d_inertial)
        # From the inertial side: with stiff constraints, the other side's terms nearly cancel.
        d_qfrc = d_inertial + mass @ d_qacc
        return solution, (d_qacc, d_qfrc, d_efc + efc_jacobian @ d_qacc)


_as_solution.defjvp(_solution_jvp, symbolic_zeros=True)
_angles_in_products = solver.derivative_hooks(quat_to_axis_angle=singularities.axis_and_angle)


def _transmission(stock: Callable[..., mjx.Data], model: mjx.Model, data: mjx.Data) -> mjx.Data:
    with _angles_in_products():  # Only here: an env may want the angle by itself.
        return stock(model, data)


# A block in which every use of MJX is differentiated this way.
implicit_gradients = solver.derivative_hooks(
    solve=_solve,
    quat_integrate=with_derivative_of(singularities.integrate),
    quat_sub=with_derivative_of(singularities.subtract),
    transmission=_transmission,
    safe_div=singularities.safe_division,
    _ray_quad=singularities.ray_roots,
    _kbi=singularities.impedance,
    collision=singularities.upright_cylinders,
    _cylinder=singularities.cylinder_distance,
)
