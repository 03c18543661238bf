"""Several seeds of one config, each a run of its own in one parent folder."""

import collections
import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from surefoot.config import keys
from surefoot.config.sources import parsed
from surefoot.core.errors import SurefootError, SurefootWarning
from surefoot.runs import run_folder

MAX_SEEDS = 1000


def narrowed(seed: int) -> int:
    """JAX takes 31 bits. Its last bits alone would make a large seed's run that of a small one."""
    return seed if seed < 2**31 else int(np.random.SeedSequence(seed).generate_state(1)[0]) >> 1


def listed(given: object) -> list[int] | None:
    """The seeds in a value of the key `seed`, or None if that is no list."""
    value = parsed(given)
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list | tuple | range):
        return None
    if not 1 <= len(value) <= MAX_SEEDS:
        raise SurefootError(f"seed takes from 1 to {MAX_SEEDS:,} seeds; got {len(value):,}.")
    seeds = [keys.SHARED["seed"].checked("seed", seed) for seed in value]
    if repeated := [seed for seed, count in collections.Counter(seeds).items() if count > 1]:
        raise SurefootError(f"seed lists {repeated[0]} twice. Remove one.")
    return seeds


def chosen(given: object, parent: Path | None, resume: bool) -> list[int] | None:
    """The seeds to train, or None for a single run. `given` is None if no seed was set."""
    seeds = listed(given)
    found = run_folder.seeds_in(parent) if parent else []
    if seeds is None and resume and found:
        seeds = found if given is None else listed([parsed(given)])
    if seeds and parent and run_folder.holds_run(parent):
        raise SurefootError(
            f"{parent} holds a single run. For several seeds, choose another --out."
        )
    begun = [x for x in found if parent and run_folder.holds_run(run_folder.of_seed(parent, x))]
    if begun and seeds is None:
        raise SurefootError(
            f"{parent} holds a run for each seed. Add --resume to go on with them, or choose "
            "another --out."
        )
    if resume and (left := [str(seed) for seed in begun if seed not in (seeds or ())]):
        message = f"The key `seed` leaves out {', '.join(left)}, which will not be resumed."
        warnings.warn(message, SurefootWarning, stacklevel=1)
    return seeds


@contextlib.contextmanager
def reserved(parent: Path, seeds: list[int], resume: bool) -> Iterator[None]:
    """Makes every seed's folder at once, so that a resume finds those that have not begun."""
    folders = [run_folder.of_seed(parent, seed) for seed in seeds] * (jax.process_index() == 0)
    for folder in (parent, *folders) if folders and not resume else ():
        run_folder.require_free(folder)
    made = [path for path in (*folders, parent, *parent.parents) if folders and not path.exists()]
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except Exception:
        if not any(map(run_folder.holds_run, folders)):  # As for one run that never began.
            with contextlib.suppress(OSError):
                for path in made:
                    (path / run_folder.LOCK).unlink(missing_ok=True)
                    path.rmdir()
        raise
