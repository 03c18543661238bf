"""The `surefoot` command: its arguments, its errors and its exit status."""

import argparse
import collections
import contextlib
import itertools
import re
import sys
import textwrap
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from surefoot import algorithms
from surefoot.cli import commands
from surefoot.config.sources import Text, parsed
from surefoot.core.errors import SurefootError, SurefootWarning, suggest
from surefoot.core.garbage import rare_full_collections
from surefoot.core.nested import Settings, is_switch
from surefoot.core.trusted import trust

__all__ = ["main"]

Action = Callable[[argparse.Namespace], int | None]
_TRACEBACK = "--traceback"
_CACHE_FAILURE = re.compile(r"Error \w+ persistent compilation cache entry for '.*?': (.*)")


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if a check found a defect, and 2 after an error message."""
    given = list(sys.argv[1:] if arguments is None else arguments)
    traces = _TRACEBACK in given
    try:
        with _plain_warnings(traces), rare_full_collections():
            options = _parse([x for x in given if x != _TRACEBACK])
            return options.action(options) or 0
    except (SurefootError, OSError) as error:
        if traces:
            traceback.print_exception(error)
        print(f"surefoot: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("surefoot: interrupted", file=sys.stderr)
        return 130


class _Parser(argparse.ArgumentParser):
    algorithm: str | None = None

    def error(self, message: str) -> NoReturn:
        raise SurefootError(f"{message}. See `{self.prog} --help`.")

    def format_help(self) -> str:
        if self.algorithm is None:
            return super().format_help()
        note = "For a Playground env, its tuned settings take the place of these defaults."
        lines = [super().format_help() + note, "", "config keys:"]
        for key, _, default, meaning in algorithms.reference(self.algorithm):
            shown = (
                ".KEY" if default == {} else f"  (default: {None if default == '' else default})"
            )
            lines.append(f"  --config.{key}{shown}")
            lines += [" " * 6 + x for x in textwrap.wrap(meaning, 94, break_on_hyphens=False)]
        return "\n".join(lines) + "\n"


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    """Returns the main parser, and each command's."""
    parser = _Parser(prog="surefoot", description="Train on MJX and MJX-Warp, safely.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Action, summary: str, takes_overrides: bool = False) -> _Parser:
        epilog = "Override any config key with --config.KEY=VALUE." if takes_overrides else None
        sub = subparsers.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=epilog,
            allow_abbrev=False,
            add_help=name not in algorithms.ALGORITHMS,  # Theirs waits for --config.
        )
        sub.set_defaults(action=action, command=name, takes_overrides=takes_overrides)
        sub.add_argument(_TRACEBACK, action="store_true", help="show where an error arose")
        if takes_overrides or name == "explain":
            sub.add_argument(
                "--trust",
                action="append",
                metavar="FILE",
                help="let a run from elsewhere run this Python file",
            )
        return sub

    for name, entry in algorithms.ALGORITHMS.items():
        sub = command(name, commands.train, entry.summary, takes_overrides=True)
        sub.algorithm = name
        sub.add_argument(
            "-h", "--help", action="store_true", help="with --config, also its env's keys"
        )
        sub.add_argument("--config", metavar="FILE_OR_ENV", help="a config file, or an env's name")
        sub.add_argument("--out", type=_path, metavar="RUN", help="default: a new folder in runs/")
        sub.add_argument("--resume", action="store_true", help="go on with the run in --out")
        sub.add_argument("--trial", action="store_true", help="shrink the run to try it on a CPU")
        sub.add_argument("--coordinator", metavar="HOST:PORT", help="process 0, for several hosts")
        sub.add_argument("--num-processes", type=int, metavar="N")
        sub.add_argument("--process-id", type=int, metavar="I")

    sub = command("eval", commands.evaluate, "Evaluate a run's policy.", takes_overrides=True)
    _add_run_arguments(sub)
    sub.add_argument("--episodes", type=int, metavar="N", help="default: as in training")
    sub.add_argument("--impl", help="jax, warp, or c for C MuJoCo; default: as in training")
    sub.add_argument("--precision", help="default, float32 or float64; default: as in training")
    either = sub.add_mutually_exclusive_group()
    either.add_argument(
        "--video", nargs="?", const=True, type=_path, metavar="FILE", help="default: RUN/video.mp4"
    )
    either.add_argument(
        "--sweep", action="append", metavar="KEY=a,b,c", help="evaluate at each value of a key"
    )
    sub.add_argument("--json", action="store_true")

    summary = "Find whether a run's policy is fit for hardware."
    sub = command("report", commands.report, summary, takes_overrides=True)
    _add_run_arguments(sub)
    sub.add_argument("--episodes", type=int, metavar="N", help="for each case; default: 32")
    sub.add_argument("--impl", help="jax, warp, or by default c for C MuJoCo")
    sub.add_argument("--out", type=_path, metavar="FILE", help="default: RUN/report.html")
    sub.add_argument("--json", action="store_true")

    summary = "Drive a run's policy in the browser, or look at an env before training."
    sub = command("play", commands.play, summary, takes_overrides=True)
    _add_run_arguments(sub, nargs="?")
    sub.add_argument("--config", metavar="FILE_OR_ENV", help="in place of a run: zero actions")
    sub.add_argument("--impl", help="jax, warp, or c for C MuJoCo")
    sub.add_argument("--port", type=int, metavar="N", help="default: 8080, or the next free one")

    summary = "Write a run's policy as ONNX, and check it."
    sub = command("export", commands.export, summary, takes_overrides=True)
    _add_run_arguments(sub)
    sub.add_argument("--out", type=_path, metavar="FILE", help="default: RUN/policy.onnx")

    sub = command("plot", commands.plot, "Plot the curves of one or more runs together.")
    sub.add_argument("runs", nargs="+", type=_path, metavar="RUN", help="or a folder of seeds")
    sub.add_argument(
        "--metric", action="append", metavar="NAME", help="a logged name, which may hold a *"
    )
    sub.add_argument("--out", type=_path, default=Path("curves.png"), metavar="FILE")

    sub = command("explain", commands.explain, "Replay a fault, find its cause and try the fixes.")
    sub.add_argument("path", type=_path, metavar="RUN_OR_RECORD")
    sub.add_argument("--env", help="the env's name, if the record cannot rebuild it")
    sub.add_argument("--view", action="store_true", help="open the state in MuJoCo's viewer")
    sub.add_argument("--json", action="store_true")

    sub = command("check", commands.check, "Try an env before a long run.", takes_overrides=True)
    sub.add_argument("env", metavar="ENV", help="an env's name, or a config file")
    sub.add_argument("--impl", help="jax, warp, or c for C MuJoCo")
    sub.add_argument("--num-envs", type=int, default=16, metavar="N")
    sub.add_argument("--steps", type=int, default=100, metavar="N")
    sub.add_argument("--no-gradient", action="store_true", help="skip the gradient")
    sub.add_argument("--no-precision", action="store_true", help="skip comparing the precisions")
    sub.add_argument("--json", action="store_true")

    sub = command("doctor", commands.doctor, "Examine the installation and the devices.")
    sub.add_argument("--json", action="store_true")

    command("envs", commands.list_envs, "List the envs that load by name.")
    return parser, subparsers.choices


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser, subparsers = _parsers()
    if arguments and not arguments[0].startswith("-") and arguments[0] not in subparsers:
        wrong = arguments[0]
        trainers = f"Each trainer is a command: {', '.join(algorithms.ALGORITHMS)}."
        hint = trainers if wrong in ("train", "fit", "run", "learn") else suggest(wrong, subparsers)
        raise SurefootError(f"There is no command {wrong!r}. {hint}")
    overrides, rest = _split_overrides(arguments)
    options, unknown = parser.parse_known_args(rest)
    for file in vars(options).get("trust") or ():
        trust(file)
    if vars(options).get("help"):
        subparsers[options.command].print_help()
        for key, value in commands.env_keys(options.config, overrides).items():
            print(f"  --config.{key}  (default: {None if str(value) == '' else value})")
        parser.exit()
    if overrides and not options.takes_overrides:
        unknown.append(f"--config.{next(iter(overrides))}")
    if unknown:
        _refuse_spaced_list(arguments, unknown)
        flag = unknown[0].partition("=")[0]
        flags = ["--help", *re.findall(r"--[\w-]+", subparsers[options.command].format_usage())]
        hint = " Config keys are set as --config.KEY=VALUE." if options.takes_overrides else ""
        raise SurefootError(f"Unknown argument {flag}. {suggest(flag, flags)}{hint}")
    options.overrides = overrides
    return options


def _split_overrides(arguments: list[str]) -> tuple[Settings, list[str]]:
    """Takes out `--config.KEY=VALUE`, `--config.KEY VALUE`, `--config.KEY` and `--noconfig.KEY`."""
    overrides: Settings = {}
    rest, pending = [], collections.deque(arguments)
    while pending:
        argument = pending.popleft()
        key, equals, value = argument.removeprefix("--config.").partition("=")
        if argument.startswith("--noconfig."):
            overrides[argument.removeprefix("--noconfig.")] = False
        elif not argument.startswith("--config."):
            rest.append(argument)
        elif equals:
            overrides[key] = Text(value)
        else:
            has_value = bool(pending) and _is_value(pending[0], key)
            overrides[key] = Text(pending.popleft()) if has_value else True
    return overrides, rest


def _is_value(word: str, key: str) -> bool:
    """In `check --config.placeholder_meshes Go1Getup`, the last word is no value of that key."""
    if word.startswith("--"):
        return False
    declared = (algorithms.named(name).keys.get(key) for name in algorithms.ALGORITHMS)
    return is_switch(parsed(Text(word))) or not any(x and x.kind is bool for x in declared)


def _refuse_spaced_list(arguments: list[str], unknown: list[str]) -> None:
    for at, flag in enumerate(arguments):
        words = list(itertools.takewhile(lambda x: not x.startswith("--"), arguments[at + 1 :]))
        key, *values = [*flag.split("=", 1), *words]
        if flag.startswith("--config.") and len(values) > 1 and unknown[0] in values[1:]:
            joined = ",".join(filter(None, (x.strip(",") for x in values)))
            raise SurefootError(
                f"{key} takes one value. Write a list without spaces: {key}={joined}"
            )


def _path(text: str) -> Path:
    if not text:  # An unset variable of the shell must not stand for the working folder.
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser()  # The shell leaves the ~ of --out=~/runs alone.


def _add_run_arguments(parser: argparse.ArgumentParser, nargs: str | None = None) -> None:
    parser.add_argument(
        "run",
        nargs=nargs,
        type=_path,
        metavar="RUN",
        help="a run's folder, or one checkpoint; Brax's too",
    )
    parser.add_argument("--checkpoint", choices=("latest", "best"), default="latest")


@contextlib.contextmanager
def _plain_warnings(traces: bool) -> Iterator[None]:
    """Shows each of our warnings once, as one line."""
    with warnings.catch_warnings():
        show_others, seen = warnings.showwarning, set()

        def show(
            message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any
        ) -> None:
            if failure := _CACHE_FAILURE.match(str(message)):  # JAX says so for every program.
                message = f"JAX cannot use its compilation cache ({failure[1]})."
            elif not issubclass(category, SurefootWarning):
                show_others(message, category, *args, **kwargs)
                return
            if str(message) not in seen:
                seen.add(str(message))
                if traces and (cause := getattr(message, "__cause__", None)):
                    traceback.print_exception(cause)
                print(f"surefoot: warning: {message}", file=sys.stderr, flush=True)

        warnings.showwarning = show
        warnings.simplefilter("always", SurefootWarning)
        yield
