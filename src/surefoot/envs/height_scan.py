"""The grid of points at which a robot senses the ground around it."""

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.core.mirror import Reflection
from surefoot.core.nested import Settings
from surefoot.core.terms import ObservationTerm
from surefoot.robots.robot import Robot

_MEANING = (
    "how far the ground is below command_origin, at each of scan_points, clipped to scan_range. "
    "They are ahead of it and to its left, level, and turn with the robot's heading"
)


class HeightScan:
    """It reaches a stride and a half beyond the front feet, and less to the sides and behind."""

    def __init__(self, robot: Robot, rows: int, columns: int) -> None:
        self._robot, self._shape = robot, (rows, columns)
        (ahead, aside), stride = np.abs(robot.footprint[:, :2]).max(axis=0), min(robot.length, 0.4)
        x = np.linspace(-ahead - 0.6 * stride, ahead + 1.4 * stride, rows)
        y = np.linspace(-1, 1, columns) * (aside + 0.5 * stride) * (columns > 1)
        self.points = np.stack(np.meshgrid(x, y, indexing="ij"), -1).reshape(-1, 2).round(4)
        self._standing = round(-robot.footprint[:, 2].mean(), 4)
        self.range = self._standing + 2 * robot.length * np.array([-1, 1])

    def term(self, noise_level: float) -> ObservationTerm:
        size, length = len(self.points), self._robot.length
        order = np.arange(size).reshape(self._shape)[:, ::-1].ravel().tolist()
        return ObservationTerm(
            "scan",
            size,
            "m",
            "heading",
            scale=round(1 / length, 2),
            noise=round(0.05 * length, 4) * noise_level,
            offset=self._standing,
            meaning=_MEANING,
            mirror=Reflection(order, [1.0] * size),
        )

    def places(self, centre: jax.Array, forward: jax.Array) -> jax.Array:
        """In the world."""
        x, y = forward[:2] / (jnp.linalg.norm(forward[:2]) + 1e-9)
        return (
            centre[:2]
            + self.points[:, :1] * jnp.stack([x, y])
            + self.points[:, 1:] * jnp.stack([-y, x])
        )

    @property
    def metadata(self) -> Settings:
        return {"scan_points": self.points.tolist(), "scan_range": self.range.tolist()}
