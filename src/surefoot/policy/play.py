"""`surefoot play`: a session in the browser, drawn by mjviser."""

import contextlib
from collections.abc import Iterator
from time import sleep
from typing import TYPE_CHECKING

import numpy as np

from surefoot.config.layering import overlaid
from surefoot.core.errors import SurefootError, optional
from surefoot.core.nested import Settings
from surefoot.envs.objects import short_name
from surefoot.policy import evaluation
from surefoot.policy.panel import Panel
from surefoot.policy.remote import NO_PUSHES, OF_RANDOMIZATION
from surefoot.policy.session import Session
from surefoot.runs.checkpoints import Checkpoint
from surefoot.train import launch, runtime
from surefoot.train.loop import StopRequest
from surefoot.upstream import envs
from surefoot.upstream.viser import HOST, local_server

if TYPE_CHECKING:
    from viser import ViserServer

_PORT = 8080


def play(
    checkpoint: Checkpoint | None, settings: Settings, overrides: Settings, port: int | None
) -> None:
    """Until Ctrl-C. `settings` are of a config, for an env with no policy."""
    optional("mjviser", "play")
    if port is not None and not 0 <= port < 65536:
        raise SurefootError(f"--port must be from 0 to 65535; got {port}.")
    with (
        _serving(port) as server,  # First, so that a busy port is refused before any compiling.
        _opened(server, checkpoint, settings, overrides) as panel,
        # A KeyboardInterrupt inside a call to C MuJoCo would come out as a traceback from XLA.
        StopRequest() as stop,
    ):
        print(f"Open http://{HOST}:{server.get_port()} in a browser. Ctrl-C stops.", flush=True)
        while not stop.number:
            sleep(panel.frame())


@contextlib.contextmanager
def _opened(
    server: "ViserServer", checkpoint: Checkpoint | None, settings: Settings, overrides: Settings
) -> Iterator[Panel]:
    # The model as it is, and no push but the user's, unless those are asked for.
    calm: Settings = {}
    if not any(key.startswith(OF_RANDOMIZATION) for key in overrides):
        calm |= {"randomization": "off", "randomization_fn": None}
    if not any(key.startswith("wrappers.push") for key in overrides):
        calm |= NO_PUSHES
    with contextlib.ExitStack() as stack:
        if checkpoint:
            trained = checkpoint.header.config
            if trained.get("impl") == "warp" and not trained.get("vision"):
                calm["impl"] = "c"  # Warp is slow for one env, and slower still on a CPU.
            policy, env = stack.enter_context(evaluation.prepared(checkpoint, calm | overrides))
            config, title = policy.config, f"step {checkpoint.step:,}"
        else:
            stack.enter_context(
                runtime.configured(settings := overlaid(settings, calm | overrides))
            )
            (config, env), policy, title = launch.env_of_config(settings, 1), None, "no policy"
        title = f"{short_name(config.eval_env or config.env)}, {title}"
        summary = envs.description_of(env).summary
        rows = [f"  {name:<15}{x}" for name, x in summary.items() if x]
        print("\n".join([f"{title} ({config.impl})", *rows]), flush=True)
        session = Session(env, config, policy)
        session.step(np.zeros(len(session.remote.ranges)))  # Compiles.
        runtime.stop_ticking()
        yield Panel(server, session, title, summary)


@contextlib.contextmanager
def _serving(port: int | None) -> Iterator["ViserServer"]:
    server = local_server(_PORT if port is None else port)
    try:
        if port and server.get_port() != port:
            raise SurefootError(f"The port {port} is in use. Choose another --port.")
        server.gui.configure_theme(show_share_button=False, show_logo=False)
        yield server
    finally:
        server.stop()
