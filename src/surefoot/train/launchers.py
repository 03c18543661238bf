"""What Slurm and Open MPI tell a process about its place in the run."""

import os
from typing import NamedTuple


class Placement(NamedTuple):
    num_processes: int | None = None  # None where JAX finds it, as it does the next.
    process_id: int | None = None
    local_device_ids: list[int] | None = None


def is_one_of_several() -> bool:
    return any((_number(x) or 1) > 1 for x in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"))


def placement() -> Placement:
    """JAX detects Open MPI by a variable that version 5 dropped, and gives each task one GPU."""
    rank = _number("OMPI_COMM_WORLD_RANK")
    size = None if rank is None else _number("OMPI_COMM_WORLD_SIZE")
    return Placement(size, rank, _local_device_ids())


def tasks_on_this_node() -> int | None:
    """None where the launcher does not say. Open MPI comes first, as it may run inside Slurm."""
    if local := _number("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return local
    tasks = _number("SLURM_STEP_NUM_TASKS") or _number("SLURM_NTASKS")
    nodes = _number("SLURM_STEP_NUM_NODES")
    return -(-tasks // nodes) if tasks and nodes else None


def idle_gpus() -> int:
    """Of those that the launcher gave this node, where several tasks get one each."""
    tasks = tasks_on_this_node() or 1
    if tasks == 1 or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return 0
    return max(len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")) - tasks, 0)


def _local_device_ids() -> list[int] | None:
    if "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    if tasks_on_this_node() == 1:
        return []  # JAX neither fills in an empty list nor hides any device for it.
    local_rank = _number("OMPI_COMM_WORLD_LOCAL_RANK")
    return None if local_rank is None else [local_rank]


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None
