"""Identifies a puck's mass and its friction from one trajectory: a push, and then a slide."""

import jax
import jax.numpy as jnp
import mujoco
import optax
from mujoco import mjx

import surefoot

XML = """
<mujoco>
  <option timestep="0.01" iterations="8" ls_iterations="8" cone="elliptic"/>
  <worldbody>
    <geom type="plane" size="5 5 0.1"/>
    <body pos="0 0 0.0997">
      <joint name="x" type="slide" axis="1 0 0"/>
      <joint type="slide" axis="0 0 1"/>
      <geom size="0.1" mass="1"/>
    </body>
  </worldbody>
  <actuator><motor joint="x"/></actuator>
</mujoco>
"""
TRUTH = {"mass": 1.4, "friction": 0.3}
GUESS = {"mass": 1.0, "friction": 0.5}
UPDATES = 600


def main() -> None:
    base = mjx.put_model(mujoco.MjModel.from_xml_string(XML), impl="jax")
    forces = jnp.where(jnp.arange(40) < 20, 12.0, 0.0)[:, None]

    def positions(log_values: dict[str, jax.Array]) -> jax.Array:
        model = base.replace(
            body_mass=base.body_mass.at[1].set(jnp.exp(log_values["mass"])),
            geom_friction=base.geom_friction.at[:, 0].set(jnp.exp(log_values["friction"])),
        )

        def step(data: mjx.Data, force: jax.Array) -> tuple[mjx.Data, jax.Array]:
            data = surefoot.step(model, data.replace(ctrl=force))
            return data, data.qpos[0]

        return jax.lax.scan(step, mjx.make_data(base), forces)[1]

    observed = jax.jit(positions)(jax.tree.map(jnp.log, TRUTH))
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, UPDATES), b2=0.95)

    def update(carry: tuple, _: None) -> tuple:
        guess, moments = carry
        gradient = jax.grad(lambda x: jnp.sum((positions(x) - observed) ** 2))(guess)
        change, moments = optimizer.update(gradient, moments)
        return (optax.apply_updates(guess, change), moments), None

    guess = jax.tree.map(jnp.log, GUESS)
    (guess, _), _ = jax.lax.scan(update, (guess, optimizer.init(guess)), length=UPDATES)
    found = jax.tree.map(jnp.exp, guess)
    for name, value in TRUTH.items():
        print(f"{name}: guessed {GUESS[name]}, found {found[name]:.4f}, true {value}")
    print(f"Largest relative error: {max(abs(found[k] / TRUTH[k] - 1) for k in TRUTH):.1e}")


if __name__ == "__main__":
    main()
