"""The env that RSL-RL's runners take."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import torch
from rsl_rl.env import VecEnv
from tensordict import TensorDict

from surefoot.adapters import crossing
from surefoot.adapters.crossing import Packed, TorchBridge
from surefoot.adapters.stateful import StatefulEnv, Step
from surefoot.core import nested
from surefoot.core.env import Env, Observation, State
from surefoot.core.errors import SurefootError
from surefoot.core.trees import is_float, named_leaves
from surefoot.upstream import envs
from surefoot.upstream.rsl import FLAT_GROUP, was_changed_in_place
from surefoot.wrappers import episode_statistics


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Finished:
    rows: jax.Array
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})


class EpisodeLog(collections.UserDict[str, torch.Tensor]):
    """The totals of the episodes that one step finished, or nothing if it finished none.

    How many there are is known only on the device, so they stay there until this is read. RSL-RL
    does that once an iteration, and averages over all the episodes.
    """

    def __init__(self, totals: _Finished | Mapping[str, torch.Tensor]) -> None:
        if isinstance(totals, _Finished):
            self._finished = totals
        else:  # From `|`.
            super().__init__(totals)

    @functools.cached_property
    def data(self) -> dict[str, torch.Tensor]:  # type: ignore[override]
        rows = np.asarray(self._finished.rows)
        totals = torch.from_numpy(rows[rows[:, 0] != 0, 1:].astype(np.float32))
        names = [f"episode/{name}" for name in self._finished.names]
        return dict(zip(names, totals.T, strict=True)) if len(totals) else {}


class Extras(TypedDict):
    time_outs: torch.Tensor
    final_obs: TensorDict
    fault: torch.Tensor
    overflow: torch.Tensor
    log: EpisodeLog


class RslRlEnv(VecEnv):
    """`wrap` for RSL-RL. A dict observation's entries are its groups, and a flat one is "state".

    Args:
        env: a single env, its name, or what `wrap` returned.
        num_envs: how many to step together.
        seed: of the starts and the randomized models.
        device: of the envs and the tensors, such as "cuda:1". By default, JAX's first.
        **options: of `wrap`, and `clip_actions` and `refill_every` of `StatefulEnv`.

    Attributes:
        core: the `StatefulEnv` inside.
        cfg: the env's own config, for RSL-RL's loggers.
    """

    def __init__(
        self,
        env: Env | str,
        num_envs: int,
        *,
        seed: int = 0,
        device: str | torch.device | jax.Device | None = None,
        **options: Any,
    ) -> None:
        own = crossing.jax_device(device)
        self.core = StatefulEnv(env, num_envs, seed=seed, device=own, view=_view, **options)
        self._bridge = TorchBridge(self.core.device)
        self.num_envs, self.num_actions = self.core.num_envs, self.core.action_size
        self.max_episode_length = self.core.max_episode_length
        self.device = self._bridge.device
        self.cfg = nested.unflatten(nested.flatten(envs.config_of(self.core.env)))
        self._lent_lengths: torch.Tensor | None = None

    def get_observations(self) -> TensorDict:
        return self._tensor_dict(self._bridge.to_torch(_groups(self.core.obs)))

    def step(self, actions: torch.Tensor) -> tuple[TensorDict, torch.Tensor, torch.Tensor, Extras]:
        lengths, self._lent_lengths = self._lent_lengths, None
        if lengths is not None and was_changed_in_place(lengths):
            self.core.elapsed = self._bridge.to_jax(lengths)
        packed, finished = self.core.step(self._bridge.to_jax(actions))
        own = packed.unpacked(self._bridge.to_torch)
        extras = Extras(
            time_outs=own["time_outs"],
            final_obs=self._tensor_dict(own["final_obs"]),
            fault=own["fault"],
            overflow=own["overflow"],
            log=EpisodeLog(finished),
        )
        return self._tensor_dict(own["obs"]), own["reward"], own["done"], extras

    def reset(self, seed: int | None = None) -> TensorDict:
        """Starts every env anew. The runners need no such call."""
        self.core.reset(seed)
        self._lent_lengths = None
        return self.get_observations()

    def close(self) -> None:
        """Returns when every incident so far has been reported and recorded."""
        self.core.close()

    @property
    def episode_length_buf(self) -> torch.Tensor:
        """The actions that each env has used of its time limit. Changing it moves those limits."""
        if self._lent_lengths is None:
            with torch.inference_mode(False):  # Its tensors keep no count of their changes.
                self._lent_lengths = self._bridge.to_torch(self.core.elapsed).long()
        return self._lent_lengths

    @episode_length_buf.setter
    def episode_length_buf(self, lengths: torch.Tensor) -> None:
        self.core.elapsed, self._lent_lengths = self._bridge.to_jax(lengths), None
        self.core.flush()  # So that there are starts for the episodes that now end sooner.

    @property
    def unwrapped(self) -> Self:
        """RSL-RL's curiosity bonus reads `unwrapped.step_dt`."""
        return self

    @property
    def step_dt(self) -> float:
        if (seconds := self.core.control_period) is None:
            raise SurefootError("The env has no `dt`. Give it one: the seconds in each step.")
        return seconds

    def _tensor_dict(self, groups: dict[str, torch.Tensor]) -> TensorDict:
        return TensorDict(groups, batch_size=[self.num_envs])


def _groups(obs: Observation) -> dict[str, jax.Array]:
    groups = named_leaves(obs) if isinstance(obs, Mapping) else {FLAT_GROUP: obs}
    # An MLP takes only floats. Pixels stay as small as they are.
    return {
        k: x.astype(jnp.float32) if is_float(x) or x.ndim <= 2 else x for k, x in groups.items()
    }


def _view(state: State) -> tuple[Packed, _Finished]:
    step = Step.of(state)
    shown = {
        "obs": _groups(step.obs),
        "final_obs": _groups(step.final_obs),
        "reward": step.reward.astype(jnp.float32),
        "done": step.terminated | step.truncated,
        "time_outs": step.truncated,
        "fault": step.fault,
        "overflow": step.overflow,
    }
    names = tuple(episode_statistics.names(state))
    return Packed.of(shown), _Finished(episode_statistics.finished(state), names)
