"""What each subcommand does. Each imports what it needs, so `--help` and `doctor` need no JAX."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from surefoot.core.errors import SurefootError, optional, require_count
from surefoot.core.nested import Settings

if TYPE_CHECKING:
    from surefoot.runs.checkpoints import Checkpoint


def train(options: Namespace) -> None:
    from surefoot.train.launch import launch
    from surefoot.train.runtime import Cluster

    launch(
        options.command,
        options.config,
        options.overrides,
        options.out,
        resume=options.resume,
        trial=options.trial,
        cluster=Cluster(options.coordinator, options.num_processes, options.process_id),
    )


def evaluate(options: Namespace) -> None:
    from surefoot.policy import evaluation
    from surefoot.runs import checkpoints, run_folder

    _compile_sooner()
    flags = {"impl": options.impl, "precision": options.precision}
    overrides = _given(flags | {"num_eval_envs": options.episodes}) | options.overrides
    if run_folder.seeds_in(options.run) and not (options.sweep or options.video):
        _each_seed(options, overrides)
        return
    checkpoint = checkpoints.loaded(options.run, options.checkpoint)
    if options.sweep:
        _sweep(options, checkpoint, overrides)
        return
    video = checkpoint.run / "video.mp4" if options.video is True else options.video
    with _only_json_on_stdout(options):
        report = evaluation.evaluate_checkpoint(checkpoint, overrides, video)
    _show(options, report, evaluation.describe(report))


def _each_seed(options: Namespace, overrides: Settings) -> None:
    from surefoot.policy import evaluation
    from surefoot.runs import checkpoints, run_folder

    say, found = _progress(options), {}
    runs = {x: run_folder.of_seed(options.run, x) for x in run_folder.seeds_in(options.run)}
    for seed, run in runs.items():
        if checkpoints.folders_in(run):
            found[seed] = checkpoints.loaded(run, options.checkpoint)
        else:
            say(f"{run.name} has no checkpoint yet.")
    if not found:
        raise SurefootError(f"No seed in {options.run} has a checkpoint. Train them with --resume.")
    with _only_json_on_stdout(options):
        rows = [
            {"value": k, **evaluation.evaluate_checkpoint(x, overrides)} for k, x in found.items()
        ]
    mean = evaluation.mean_of(rows)
    table = evaluation.table("seed", [*map(str, found), "mean"], [*rows, mean])
    _show(options, {"key": "seed", "rows": rows, "mean": mean}, "\n".join(table))


def _sweep(options: Namespace, checkpoint: "Checkpoint", overrides: Settings) -> None:
    from surefoot.config.sources import Text, parsed
    from surefoot.policy.evaluation import Sweep, table

    if len(options.sweep) > 1:
        raise SurefootError("--sweep takes one key. Run the command again for the other.")
    sweep, say = Sweep.parse(options.sweep[0]), _progress(options)
    with _only_json_on_stdout(options):
        shown, reports = itertools.tee(sweep.evaluate(checkpoint, overrides))
        for line in table(sweep.key, sweep.values, shown):
            say(line)
    rows = [{"value": parsed(Text(x)), **y} for x, y in zip(sweep.values, reports, strict=True)]
    _show_json(options, {"key": sweep.key, "rows": rows})


def report(options: Namespace) -> None:
    from surefoot.core import storage
    from surefoot.report import assessment, findings, page
    from surefoot.runs import checkpoints

    optional("matplotlib", "plot")
    if options.episodes is not None:
        require_count("--episodes", options.episodes)
    _compile_sooner()
    checkpoint = checkpoints.loaded(options.run, options.checkpoint)
    path = options.out or checkpoint.run / "report.html"
    is_a_page = path.suffix.lower() == ".html" and not path.is_dir()  # So nothing else is replaced.
    if not (is_a_page and os.access(path.parent, os.W_OK)):
        raise SurefootError(f"Cannot write {path}. Give --out an .html file in a folder of yours.")
    flags = _given({"impl": options.impl, "num_eval_envs": options.episodes})
    with _only_json_on_stdout(options):
        assessed = assessment.assess(checkpoint, flags | options.overrides)
    found = findings.findings(assessed)
    data = {"findings": found, **dataclasses.asdict(assessed.results)}
    _show(options, data, page.summary(assessed.results, found))
    storage.write_atomically(path, page.html(assessed, found).encode(errors="replace"))
    _progress(options)(f"Wrote {path}")


def play(options: Namespace) -> None:
    from surefoot.policy import play
    from surefoot.runs import checkpoints

    if (options.run is None) == (options.config is None):
        raise SurefootError("play takes either a run, or --config for an env with no policy.")
    if options.config and options.checkpoint != "latest":
        raise SurefootError("--checkpoint is for a run, and --config has no policy. Remove it.")
    _compile_sooner()
    overrides = _given({"impl": options.impl}) | options.overrides
    if options.run:
        play.play(checkpoints.loaded(options.run, options.checkpoint), {}, overrides, options.port)
    else:
        play.play(None, _read(options.config, overrides), overrides, options.port)


def export(options: Namespace) -> None:
    from surefoot.policy import export

    _compile_sooner()
    print(export.export_run(options.run, options.checkpoint, options.out, options.overrides))


def plot(options: Namespace) -> None:
    from surefoot.runs import plots

    plots.plot(options.runs, options.metric or (), options.out)
    print(f"Wrote {options.out}")


def explain(options: Namespace) -> None:
    from surefoot.diagnose import explanation, viewer
    from surefoot.policy import evaluation
    from surefoot.runs import run_folder
    from surefoot.train import runtime

    _compile_sooner()
    run_folder.refuse_seeds(options.path)
    records = explanation.find_records(options.path)
    say = _progress(options)
    report = None
    with runtime.configured({}), _only_json_on_stdout(options):
        if records:
            report = explanation.explain(records[0], options.env, on_line=say)
        if len(records) > 1:
            say(f"\nThere are {len(records) - 1} more in {records[0].parent}; name one to see it.")
        if gradient := evaluation.explain_dropped_gradients(options.path, options.env):
            say(f"\n{gradient}" if records else gradient)
    if not (records or gradient):
        say(f"{options.path} holds no fault records.")
    data = dataclasses.asdict(report) if report else {}
    _show_json(options, data | {"records": records, "gradient": gradient})
    if options.view and records:
        viewer.view(records[0])


def check(options: Namespace) -> int:
    from surefoot.config.schema import FITS_FLOAT32
    from surefoot.train import launch, runtime

    for flag, count in (("--num-envs", options.num_envs), ("--steps", options.steps)):
        FITS_FLOAT32.require(flag, count)
    _compile_sooner()
    settings = _read(options.env, _given({"impl": options.impl}) | options.overrides)
    say = _progress(options)
    with runtime.configured(settings), _only_json_on_stdout(options):
        report = launch.check_config(
            settings,
            options.num_envs,
            steps=options.steps,
            gradient=not options.no_gradient,
            precisions=not options.no_precision,
            on_finding=lambda finding: say(finding.row()),
        )
    _show_json(options, report.to_dict())
    return 0 if report.ok else 1


def doctor(options: Namespace) -> int:
    from surefoot.diagnose.doctor import examine

    report = examine()
    _show(options, report.to_dict(), str(report))
    return 0 if report.ok else 1


def list_envs(_options: Namespace) -> None:
    from surefoot.envs import catalogue

    for entry in catalogue().values():
        note = "needs Menagerie, or placeholder_meshes" if entry.needs_assets else ""
        note = note if entry.tested else "needs Menagerie; untested"
        print(f"{entry.name:<38}{entry.suite:<18}{note}".rstrip())


def env_keys(source: str | None, overrides: Settings) -> Settings:
    """What `env_overrides` takes, with the values that hold, for the env that these name."""
    from surefoot.config.resolution import NOT_ENV_OVERRIDES
    from surefoot.envs import loading, objects

    settings = overrides if source is None else _read(source, overrides)
    if not (name := settings.get("env")) or objects.is_label(name):
        return {}
    own = loading.defaults_of(name)
    defaults = {f"env_overrides.{k}": x for k, x in own.items() if k not in NOT_ENV_OVERRIDES}
    return {key: settings.get(key, default) for key, default in defaults.items()}


def _read(source: str, overrides: Settings) -> Settings:
    from surefoot.config import layering, sources, stored_code
    from surefoot.train import environments

    settings = sources.read_source(source)
    if sources.is_a_runs(source):
        settings = environments.with_kept_robot(settings, sources.run_of(source))
        stored_code.require_known(settings | overrides, overrides)
    return layering.overlaid(settings, overrides)


def _compile_sooner() -> None:
    from surefoot.upstream import xla

    xla.prefer_quick_cpu_compiler()


def _given(flags: Settings) -> Settings:
    return {key: value for key, value in flags.items() if value is not None}


def _only_json_on_stdout(options: Namespace) -> contextlib.AbstractContextManager[object]:
    """Envs and libraries print as they please."""
    return contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout)


def _show(options: Namespace, data: Mapping[str, object], text: str) -> None:
    _show_json(options, data)
    if not options.json:
        print(text)


def _show_json(options: Namespace, data: Mapping[str, object]) -> None:
    if options.json:
        print(json.dumps(_plain(data), indent=2))


def _progress(options: Namespace) -> Callable[[str], None]:
    """Shows a line at once, even through a pipe, so that an interrupt loses nothing."""
    return functools.partial(print, file=sys.stderr if options.json else sys.stdout, flush=True)


def _plain(value: object) -> object:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    is_unspellable = isinstance(value, float) and not math.isfinite(value)
    return str(value) if is_unspellable or isinstance(value, Path) else value
