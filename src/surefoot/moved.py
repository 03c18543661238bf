"""Keeps the modules that have moved since release 0.1.0 importable under their old names."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    f"surefoot.{old}": f"surefoot.{new}"
    for old, new in {
        "errors": "core.errors",
        "extras": "core.extras",
        "garbage": "core.garbage",
        "leaves": "core.trees",
        "nested": "core.nested",
        "plotting": "core.plotting",
        "python_files": "core.python_files",
        "storage": "core.storage",
        "diagnose.referee": "diagnose.c_mujoco",
        "train.checkpoints": "runs.checkpoints",
        "train.config_sources": "config.sources",
        "train.curves": "runs.curves",
        "train.export": "policy.export",
        "train.policy": "policy.loading",
        "train.run_folder": "runs.run_folder",
        "train.video": "policy.video",
        "wrappers.faults": "faults.detection",
        "wrappers.host": "core.host",
        "wrappers.randomization": "physics.randomization",
        "wrappers.recorder": "faults.recorder",
        "wrappers.records": "faults.records",
        "wrappers.state": "core.state",
    }.items()
}


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Python asks it last, and it answers only for the names above."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
