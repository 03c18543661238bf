"""`surefoot explain`: replays a fault, finds its cause, and tries the cures."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import mujoco

from surefoot.core.env import Env
from surefoot.core.errors import SurefootError, one_line
from surefoot.diagnose import c_mujoco, lead_up, rebuilding
from surefoot.diagnose.account import Explanation, Narrator
from surefoot.diagnose.inquiry import Inquiry
from surefoot.faults import records
from surefoot.upstream import envs
from surefoot.wrappers import Fault


def find_records(path: str | os.PathLike[str]) -> list[Path]:
    """Takes a run, its `faults` folder or one record."""
    path = Path(path).expanduser()
    if not path.exists():
        raise SurefootError(f"There is no run or fault record at {path}.")
    if path.is_file():
        return [path]
    return sorted([*path.glob(records.PATTERN), *path.glob(f"faults/{records.PATTERN}")])


def explain(
    path: str | os.PathLike[str],
    env: Env | str | None = None,
    *,
    on_line: Callable[[str], None] | None = None,
) -> Explanation:
    """Explains one record, or a folder's first.

    Args:
        path: a run, a folder of records, or one record.
        env: the single env as it was given to `wrap` or `fit`, or its name. By default it is
            rebuilt as the record says, from files that you have named before or passed to `trust`.
        on_line: called with each line of the report as it is found, such as `print`.
    """
    return _explain(path, env, True, on_line)


def locate(path: str | os.PathLike[str], env: Env | None) -> Explanation:
    """Like `explain`, but tries no cures and saves no files."""
    return _explain(path, env, False, None)


def _explain(
    path: str | os.PathLike[str],
    env: Env | str | None,
    thorough: bool,
    on_line: Callable[[str], None] | None,
) -> Explanation:
    found = find_records(path)
    if not found:
        raise SurefootError(f"{path} holds no fault records.")
    record = records.read_record(found[0])
    header = record.header
    sources = Fault.names(header.fault | (Fault.OVERFLOW if header.overflow else 0))
    report = Explanation(record.path, sources)
    narrate = Narrator(report, on_line)
    narrate()
    env = rebuilding.env_of(record, env, report.notes)
    narrate()

    inquiry = Inquiry(env, record, report, narrate)
    inquiry.find_cause()
    if thorough:
        inquiry.try_cures()
        _save_files(env, inquiry.model, record, report)
    narrate()
    return report


def _save_files(
    env: Env, model: mujoco.MjModel | None, record: records.FaultRecord, report: Explanation
) -> None:
    with _noting_failure(report):
        if model is not None and "physics/qpos" in record.arrays:
            report.files.append(c_mujoco.save_for_viewer(model, envs.innermost(env), record))
    with _noting_failure(report):
        report.files += filter(None, [lead_up.plot(record, model)])


@contextlib.contextmanager
def _noting_failure(report: Explanation) -> Iterator[None]:
    try:
        yield
    except (OSError, SurefootError) as error:
        report.notes.append(f"A file was not saved: {one_line(error)}")
