"""`surefoot play`: a session in the browser, drawn by mjviser."""

import contextlib
import queue
from collections import deque
from collections.abc import Iterator
from time import monotonic, sleep
from typing import TYPE_CHECKING

import numpy as np

from surefoot.config.layering import overlaid
from surefoot.core.errors import SurefootError, optional
from surefoot.core.nested import Settings
from surefoot.envs.objects import short_name
from surefoot.policy import evaluation
from surefoot.policy.session import Session
from surefoot.runs.checkpoints import Checkpoint
from surefoot.train import launch, runtime
from surefoot.train.loop import StopRequest
from surefoot.upstream import envs
from surefoot.upstream.viser import HOST, local_server
from surefoot.wrappers.sim_to_real import INTERVAL

if TYPE_CHECKING:
    from viser import ViserServer

_PORT = 8080
_VELOCITY = ("Forward (m/s)", "Sideways (m/s)", "Turn (rad/s)")
_FRAME, _AVERAGED = 1 / 30, 1.0  # In seconds. The speed swings with every step of a gait.


def play(
    checkpoint: Checkpoint | None, settings: Settings, overrides: Settings, port: int | None
) -> None:
    """Until Ctrl-C. `settings` are of a config, for an env with no policy."""
    optional("mjviser", "play")
    if port is not None and not 0 <= port < 65536:
        raise SurefootError(f"--port must be from 0 to 65535; got {port}.")
    with _opened(checkpoint, settings, overrides) as (session, title), _serving(port) as server:
        panel = _Panel(server, session, title)
        # A KeyboardInterrupt inside a call to C MuJoCo would come out as a traceback from XLA.
        with StopRequest() as stop:
            address = f"http://{HOST}:{server.get_port()}"
            print(f"Open {address} in a browser. Ctrl-C stops.", flush=True)
            while not stop.number:
                panel.frame()


@contextlib.contextmanager
def _opened(
    checkpoint: Checkpoint | None, settings: Settings, overrides: Settings
) -> Iterator[tuple[Session, str]]:
    # The model as it is, and no push but the user's, unless those are asked for.
    calm: Settings = {}
    if not any(key.startswith(("randomization", "env_overrides.randomize")) for key in overrides):
        calm |= {"randomization": "off", "randomization_fn": None}
    if not any(key.startswith("wrappers.push") for key in overrides):
        pushes = {"push_strength": 0, "push_interval": INTERVAL, "push_body": None}
        calm |= {f"wrappers.{key}": value for key, value in pushes.items()}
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
        session.step(np.zeros(len(session.limits)))  # Compiles.
        runtime.stop_ticking()
        yield session, title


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


class _Panel:
    """The controls and the scene. Clicks arrive on other threads, and wait for the next frame."""

    def __init__(self, server: "ViserServer", session: Session, title: str) -> None:
        gui, self._session = server.gui, session
        gui.set_panel_label(title)
        self._scene = optional("mjviser", "play").ViserMujocoScene(server, session.model, 1)
        self._scene.camera_tracking_enabled = True

        has_speed, count = session.achieved is not None, len(session.limits)
        labels = _VELOCITY if has_speed else [f"Command {i}" for i in range(count)]
        self._sliders = [
            gui.add_slider(label, -limit, limit, 0.01, 0.0, disabled=not limit)
            for label, limit in zip(labels, session.limits.tolist(), strict=True)
        ]
        self._commanded, self._achieved = (
            gui.add_text(label, "", disabled=True, visible=is_shown)
            for label, is_shown in (("Commanded", count > 0), ("Achieved", has_speed))
        )
        if (terrain := session.terrain) and session.ground:
            kind, step = session.ground
            most = round(terrain.step_height * max(1.5, *terrain.levels), 3)
            self._ground = (
                gui.add_dropdown("Ground", terrain.kinds, initial_value=kind),
                gui.add_slider("Step (m)", 0.0, most, 0.001, step),
            )
        self._strength = gui.add_slider("Shove (m/s)", 0.0, 3.0, 0.1, 0.5)
        self._clicks = queue.SimpleQueue[str]()
        for label in ("Push", "Reset"):
            gui.add_button(label).on_click(lambda event: self._clicks.put(event.target.label))
        self._paused = gui.add_checkbox("Pause", False)
        self._status = gui.add_text("Time", "", disabled=True)
        with gui.add_folder("View", expand_by_default=False):
            self._scene.create_scene_gui(camera_distance=session.distance, camera_azimuth=135)

        self._recent: deque[np.ndarray] = deque(maxlen=max(round(_AVERAGED / session.seconds), 1))
        self._due, self._steps = monotonic(), 0

    def frame(self) -> None:
        session, end = self._session, monotonic() + _FRAME
        command = np.array([slider.value for slider in self._sliders], float)
        if session.ground and session.ground != (
            chosen := (self._ground[0].value, self._ground[1].value)
        ):
            session.ground = chosen
            session.reset()
        self._due = max(self._due, monotonic() - _FRAME)  # A slow env does not catch up.
        while self._due < end and monotonic() < end and not self._paused.value:
            click = None if self._clicks.empty() else self._clicks.get()
            if click == "Reset":
                session.reset()
            session.step(command, self._strength.value if click == "Push" else 0.0)
            self._recent.append(np.zeros(3) if session.achieved is None else session.achieved)
            self._due, self._steps = self._due + session.seconds, self._steps + 1
        self._commanded.value = _listed(command)
        self._achieved.value = _listed(np.mean(self._recent or [np.zeros(3)], axis=0))
        self._status.value = f"{self._steps * session.seconds:.1f} s; falls: {session.endings}"
        self._scene.update_from_mjdata(session.data)
        sleep(max(end - monotonic(), 0))


def _listed(values: np.ndarray) -> str:
    return ", ".join(f"{round(x, 2) + 0.0:.2f}" for x in values)
