"""Gymnasium's vector env."""

import operator
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

import jax
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from mujoco import mjx

from surefoot.adapters import crossing
from surefoot.adapters.crossing import Packed, TorchBridge
from surefoot.adapters.stateful import StatefulEnv, Step
from surefoot.core.env import Env, State, physics_of
from surefoot.core.errors import SurefootError, require_choice
from surefoot.core.trees import PyTree
from surefoot.physics.offscreen import POSE_FIELDS, Renderer
from surefoot.robots import assets
from surefoot.upstream import envs

_SIZE, _MAX_BYTES = (240, 320), 2**30


class Frames:
    def __init__(
        self, core: StatefulEnv, size: tuple[int, int] | None, camera: str | int | None
    ) -> None:
        model = envs.mj_model_of(core.env)
        if model is None or not isinstance(physics_of(core.state_shapes()), mjx.Data):
            raise SurefootError("Rendering needs an env on MJX with an `mj_model`.")
        model = assets.for_rendering(core.env, model)
        self._core, self._renderer = core, Renderer(model, _SIZE if size is None else size, camera)

    def draw(self, indices: Sequence[int]) -> tuple[np.ndarray, ...]:
        count = self._core.num_envs
        if np.ndim(indices) != 1:
            raise SurefootError(f"render takes a list of envs, such as [0]; got {indices!r}.")
        if len(indices) * self._renderer.frame_bytes > _MAX_BYTES:
            raise SurefootError(
                f"{len(indices):,} frames would take more than 1 GiB, the limit. Choose a few, as "
                "in env.unwrapped.render([0, 1]), or lower render_size."
            )
        for index in indices:
            if not (isinstance(index, Integral) and 0 <= index < count):
                raise SurefootError(f"The envs are numbered from 0 to {count - 1}; got {index!r}.")
        physics = physics_of(self._core.state)
        poses = jax.device_get([getattr(physics, name) for name in POSE_FIELDS])
        return tuple(self._renderer.draw([field[i] for field in poses]) for i in indices)

    def close(self) -> None:
        self._renderer.close()


if TYPE_CHECKING:
    import torch

Arrays = Literal["numpy", "jax", "torch"]
Array: TypeAlias = "np.ndarray | jax.Array | torch.Tensor"
Obs: TypeAlias = "Array | dict[str, Array]"
Info = dict[str, PyTree]


class GymnasiumEnv(VectorEnv):
    """`wrap` as a `VectorEnv`, which resets an env in the step that ends it.

    Args:
        env: a single env, its name, or what `wrap` returned.
        num_envs: how many to step together.
        seed: of the first `reset`, unless that is given its own.
        arrays: the library whose arrays it takes and gives. Only NumPy waits for the device.
        device: of the envs, such as "cuda:1". By default, JAX's first.
        render_mode: "rgb_array" lets `render` draw the envs.
        render_size: the height and the width of a frame.
        camera: the name or the index of one in the model. By default, its first.
        **options: of `wrap`, and `clip_actions` and `refill_every` of `StatefulEnv`.

    Attributes:
        core: the `StatefulEnv` inside.
    """

    def __init__(
        self,
        env: Env | str,
        num_envs: int,
        *,
        seed: int = 0,
        arrays: Arrays = "numpy",
        device: "str | torch.device | jax.Device | None" = None,
        render_mode: Literal["rgb_array"] | None = None,
        render_size: tuple[int, int] | None = None,
        camera: str | int | None = None,
        **options: Any,
    ) -> None:
        require_choice("arrays", arrays, get_args(Arrays))
        if render_mode is not None:
            require_choice("render_mode", render_mode, ["rgb_array"])
        elif render_size is not None or camera is not None:
            raise SurefootError('render_size and camera need render_mode="rgb_array".')
        view = _shown if arrays == "jax" else lambda state: Packed.of(_shown(state))
        own = crossing.jax_device(device)
        self.core = StatefulEnv(env, num_envs, seed=seed, device=own, view=view, **options)
        self.num_envs, self.render_mode, self._arrays = self.core.num_envs, render_mode, arrays
        self._bridge = TorchBridge(self.core.device) if arrays == "torch" else None
        self._frames = Frames(self.core, render_size, camera) if render_mode else None
        super().reset(seed=int(seed))

        self.single_observation_space = _space_of(self.core.state_shapes().obs)
        self.single_action_space = spaces.Box(-1, 1, (self.core.action_size,), np.float32)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "render_modes": ["rgb_array"]}
        if seconds := self.core.control_period:
            self.metadata["render_fps"] = 1 / seconds

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[Obs, Info]:
        """Starts every env anew, kept state included. They share one stream of random numbers."""
        if options:
            raise SurefootError(
                f"reset takes no options; got {', '.join(options)}. An env that ends resets itself."
            )
        obs = self.core.reset(seed)
        super().reset(seed=None if seed is None else int(seed))
        return self._converted(obs), {}

    def step(self, actions: Array) -> tuple[Obs, Array, Array, Array, Info]:
        result: PyTree = self.core.step(self._bridge.to_jax(actions) if self._bridge else actions)
        if isinstance(result, Packed):
            result = result.unpacked(self._converted)
        obs, reward, terminated, truncated, info = result
        return (
            obs,
            reward,
            terminated,
            truncated,
            _as_gymnasiums_own(info) if self._arrays == "numpy" else info,
        )

    def render(self, envs: Sequence[int] | None = None) -> tuple[np.ndarray, ...]:
        """An RGB frame of each env, or of those at these indices."""
        if self._frames is None:
            raise SurefootError('To render, make the env with render_mode="rgb_array".')
        return self._frames.draw(range(self.num_envs) if envs is None else envs)

    def close_extras(self, **_: object) -> None:
        self.core.close()
        if self._frames:
            self._frames.close()

    def _converted(self, tree: PyTree) -> PyTree:
        if self._bridge:
            return self._bridge.to_torch(tree)
        return crossing.to_numpy(tree) if self._arrays == "numpy" else tree


def _shown(state: State) -> tuple[PyTree, ...]:
    step = Step.of(state)
    done = step.terminated | step.truncated
    info = {"fault": step.fault, "overflow": step.overflow, "metrics": step.metrics}
    final_info = {"fault": step.fault, "episode_metrics": step.episode_metrics}
    info |= {"final_obs": step.final_obs, "final_info": final_info}
    info |= {"_final_obs": done, "_final_info": done}
    return step.obs, step.reward, step.terminated, step.truncated, info


def _as_gymnasiums_own(info: Info) -> Info:
    """Its users index `final_obs` by env, and expect no such entries if none ended."""
    if not len(ended := np.flatnonzero(info["_final_obs"])):
        return {key: value for key, value in info.items() if "final_" not in key}
    if isinstance(info["final_obs"], np.ndarray):  # NumpyToTorch fails on an array of objects.
        return info
    final_obs = np.full(len(info["_final_obs"]), None, object)
    for index in ended:
        final_obs[index] = jax.tree.map(operator.itemgetter(index), info["final_obs"])
    return info | {"final_obs": final_obs}


def _space_of(obs: PyTree) -> spaces.Space:
    """Of one env, from the shapes of a batch."""
    if isinstance(obs, Mapping):
        return spaces.Dict({name: _space_of(part) for name, part in obs.items()})
    low, high = (0, 1) if obs.dtype == bool else (-np.inf, np.inf)
    if obs.dtype.kind in "iu":
        low, high = np.iinfo(obs.dtype).min, np.iinfo(obs.dtype).max
    return spaces.Box(low, high, obs.shape[1:], obs.dtype)
