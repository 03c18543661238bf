"""The `surefoot` command. Each subcommand imports what it needs, so that `--help` is quick."""

import argparse
import contextlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from surefoot.errors import SurefootError, SurefootWarning, suggest
from surefoot.train.config_sources import split_overrides


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if a check found a defect, and 2 after an error message."""
    try:
        with _plain_warnings():
            options = _parse(list(sys.argv[1:] if arguments is None else arguments))
            return options.run(options) or 0
    except (SurefootError, OSError) as error:
        print(f"surefoot: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("surefoot: interrupted", file=sys.stderr)
        return 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SurefootError(f"{message}. See `{self.prog} --help`.")


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="surefoot", description="Train on MJX and MJX-Warp, safely.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, summary: str, takes_overrides: bool = False) -> Any:
        epilog = "Override any config key with --config.KEY=VALUE." if takes_overrides else None
        sub = commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, allow_abbrev=False
        )
        sub.set_defaults(run=run, command=name, takes_overrides=takes_overrides)
        return sub

    for name in ("ppo", "apg"):
        sub = command(name, _train, f"Train with Brax's {name.upper()}.", takes_overrides=True)
        sub.add_argument("--config", metavar="FILE_OR_ENV", help="a config file, or an env's name")
        sub.add_argument("--out", type=Path, metavar="RUN", help="default: a new folder in runs/")
        sub.add_argument("--resume", action="store_true", help="go on with the run in --out")
        sub.add_argument("--trial", action="store_true", help="shrink the run to try it on a CPU")
        sub.add_argument("--coordinator", metavar="HOST:PORT", help="process 0, for several hosts")
        sub.add_argument("--num-processes", type=int, metavar="N")
        sub.add_argument("--process-id", type=int, metavar="I")

    command("envs", _list_envs, "List the envs that load by name.")

    if arguments and not arguments[0].startswith("-") and arguments[0] not in commands.choices:
        wrong = arguments[0]
        raise SurefootError(f"There is no command {wrong!r}. {suggest(wrong, commands.choices)}")
    overrides, rest = split_overrides(arguments)
    options, unknown = parser.parse_known_args(rest)
    if overrides and not options.takes_overrides:
        unknown.append(f"--config.{next(iter(overrides))}")
    if unknown:
        flag = unknown[0].partition("=")[0]
        usage = commands.choices[options.command].format_usage().replace("]", " ").split("[")
        flags = [word for part in usage for word in part.split() if word.startswith("--")]
        hint = " Config keys are set as --config.KEY=VALUE." if options.takes_overrides else ""
        raise SurefootError(f"Unknown argument {flag}. {suggest(flag, ['--help', *flags])}{hint}")
    options.overrides = overrides
    return options


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """Shows each of our warnings once, as one line."""
    with warnings.catch_warnings():
        show_others, seen = warnings.showwarning, set()

        def show(message: Any, category: Any, *args: Any, **kwargs: Any) -> None:
            if not issubclass(category, SurefootWarning):
                show_others(message, category, *args, **kwargs)
            elif str(message) not in seen:
                seen.add(str(message))
                print(f"surefoot: warning: {message}", file=sys.stderr, flush=True)

        warnings.showwarning = show
        warnings.simplefilter("always", SurefootWarning)
        yield


def _train(options: argparse.Namespace) -> None:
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


def _list_envs(_options: argparse.Namespace) -> None:
    from surefoot.envs import catalogue

    for entry in catalogue().values():
        note = "needs Menagerie, or placeholder_meshes" if entry.needs_assets else ""
        note = note if entry.tested else "needs Menagerie; untested"
        print(f"{entry.name:<38}{entry.suite:<18}{note}".rstrip())
