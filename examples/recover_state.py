"""Recovers a batch of states from noisy copies, by descending through one physics step.

The model has contacts, a massless body and a solver with eight iterations.
"""

import jax
import jax.numpy as jnp
import mujoco
import optax
from mujoco import mjx

import surefoot

XML = """
<mujoco>
  <option timestep="0.002" iterations="8" ls_iterations="8"/>
  <!-- The contact force sets in gradually. A jump at the first touch would trap the descent. -->
  <default><geom solimp="0 0.95 0.02"/></default>
  <worldbody>
    <geom type="plane" size="2 2 0.1"/>
    <body pos="0 0 0.095">
      <joint type="slide" axis="1 0 0"/>
      <joint type="slide" axis="0 0 1"/>
      <geom size="0.1"/>
      <body name="massless">
        <body pos="0.15 0 0.1">
          <joint type="hinge" axis="0 1 0"/>
          <geom size="0.03" pos="0.2 0 0" contype="0" conaffinity="0"/>
          <body name="massless tip" pos="0.25 0 0"><site/></body>
        </body>
      </body>
    </body>
  </worldbody>
</mujoco>
"""
BATCH, UPDATES = 16, 3000


def main() -> None:
    model = mjx.put_model(mujoco.MjModel.from_xml_string(XML), impl="jax")
    data = mjx.make_data(model)
    # Positions are scaled, because a millimetre of contact depth matters as much as a cm/s.
    scale = jnp.array([0.1, 0.1, 0.1, 1, 1, 1])

    def advance(state: jax.Array) -> jax.Array:
        qpos, qvel = jnp.split(scale * state, 2)
        stepped = surefoot.step(model, data.replace(qpos=qpos, qvel=qvel))
        return jnp.concatenate([stepped.qpos, stepped.qvel]) / scale

    state_key, noise_key = jax.random.split(jax.random.PRNGKey(0))
    truth = 0.02 * jax.random.normal(state_key, (BATCH, 6))
    noisy = truth + 0.02 * jax.random.normal(noise_key, truth.shape)
    target = jax.jit(jax.vmap(advance))(truth)
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, UPDATES))

    def loss(guess: jax.Array) -> jax.Array:
        return jnp.sum((jax.vmap(advance)(guess) - target) ** 2)

    def update(carry: tuple, _: None) -> tuple:
        guess, moments = carry
        gradient = jax.grad(loss)(guess)
        change, moments = optimizer.update(gradient, moments)
        return (guess + change, moments), jnp.isfinite(gradient).all()

    (guess, _), finite = jax.lax.scan(update, (noisy, optimizer.init(noisy)), length=UPDATES)
    print(f"Every gradient was finite: {finite.all()}")
    print(f"Largest noise: {jnp.abs(noisy - truth).max():.1e}")
    print(f"Largest error: {jnp.abs(guess - truth).max():.1e}")


if __name__ == "__main__":
    main()
