"""The grid of points at which a robot senses the ground around it."""

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from surefoot.core.errors import SurefootError
from surefoot.core.mirror import Reflection
from surefoot.core.nested import Settings, is_on, is_switch, numbers_in
from surefoot.core.terms import ObservationTerm
from surefoot.robots.robot import Robot

_MOST_POINTS = 64
_MEANING = (
    "how far the ground is below command_origin, at each of scan_points, clipped to scan_range. "
    "They are ahead of it and to its left, level, and turn with the robot's heading"
)


def settings(config: ConfigDict, is_uneven: bool) -> Settings:
    """What the `terrain` section's keys for it come to. A level floor needs no scan."""
    if not (config.scan is None or is_switch(config.scan)):
        raise SurefootError(f"terrain.scan must be true or false; got {config.scan!r}.")
    usual = (11, 5) if is_uneven or is_on(config.scan) else 0
    size = numbers_in(
        "terrain.scan_size", usual if config.scan_size is None else config.scan_size, 2, "0 or more"
    )
    scan = all(size) if config.scan is None else is_on(config.scan)
    if any(x % 1 or not scan <= x <= _MOST_POINTS for x in size):
        raise SurefootError(
            f"terrain.scan_size is the points along and across, each from 1 to {_MOST_POINTS}, or "
            f"0 for no scan at all, with terrain.scan=false; got {config.scan_size!r}."
        )
    return {"terrain.scan": scan, "terrain.scan_size": [int(x) for x in size]}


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
