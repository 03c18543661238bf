"""The page of `surefoot play`: its controls, and its scene."""

import contextlib
import functools
import html
import math
import queue
from collections import deque
from collections.abc import Callable, Mapping
from time import monotonic
from typing import TYPE_CHECKING

import numpy as np

from surefoot.core.errors import optional
from surefoot.policy.remote import AXES
from surefoot.policy.session import Session
from surefoot.upstream.viser import track

if TYPE_CHECKING:
    from viser import GuiApi, GuiEvent, SceneApi, ViserServer

_FRAME, _AVERAGED = 1 / 30, 1.0  # In seconds. The speed swings with every step of a gait.
_DEAD_ZONE = 0.08  # Of a slider's longer half.
# A slider's own box drops the sign as -0.3 is typed, so each has a box of ours instead.
_WITHOUT_BOXES = """<style>
.mantine-Slider-root { margin-bottom: 0.6em }
.mantine-Slider-root + .mantine-NumberInput-root { display: none }
</style>"""
_ARROW, _FEET = (30, 110, 255), (230, 30, 200)


class Panel:
    """Clicks arrive on other threads, and wait for the next frame."""

    def __init__(
        self, server: "ViserServer", session: Session, title: str, summary: Mapping[str, str]
    ) -> None:
        gui, remote, self._server, self._session = server.gui, session.remote, server, session
        gui.set_panel_label(title)
        gui.add_html(_WITHOUT_BOXES)
        self._scene = optional("mjviser", "play").ViserMujocoScene(server, session.model, 1)
        track(self._scene, remote.base)
        self._marks = _Marks(server.scene, session)

        labels = [f"Command {i}" for i in range(len(remote.ranges))]
        if remote.has_speed:
            labels = [f"{axis.title()} ({unit})" for axis, unit in AXES.items()]
        self._levers = [
            _Lever(gui, label, low, high, is_on=session.has_policy)
            for label, (low, high) in zip(labels, remote.ranges.tolist(), strict=True)
        ]
        self._clicks = queue.SimpleQueue[Callable[[], None]]()
        stop = gui.add_button("Stop", visible=bool(labels), disabled=not session.has_policy)
        stop.on_click(lambda _: self._clicks.put(self._stop))
        self._commanded = gui.add_text("Commanded", "", disabled=True, visible=bool(labels))
        self._achieved = gui.add_text("Achieved", "", disabled=True, visible=remote.has_speed)
        if (terrain := remote.terrain) and session.ground:
            kind, step = session.ground
            self._kind = gui.add_dropdown("Ground", terrain.kinds, initial_value=kind)
            most = round(terrain.step_height * max(1.5, *terrain.levels), 3)
            self._step = _Lever(gui, "Step (m)", 0, most, first=step, step=0.001)
        self._strength = _Lever(gui, "Shove (m/s)", 0, 3, first=0.5, step=0.1)
        self._push = gui.add_button("Push")
        self._push.on_click(
            lambda _: self._clicks.put(functools.partial(self._shove, self._strength.value))
        )
        gui.add_button("Reset").on_click(lambda _: self._clicks.put(self._reset))
        self._paused = gui.add_checkbox("Pause", False)
        self._status = gui.add_text("Time", "", disabled=True)
        if rows := [f"<b>{html.escape(k)}</b>: {html.escape(x)}" for k, x in summary.items() if x]:
            with gui.add_folder(
                "The arrow is forward, and the balls are feet" if remote.robot else "Summary"
            ):
                gui.add_html(
                    f'<div style="font-size: 12px; padding: 0 1em">{"<br>".join(rows)}</div>'
                )
        with gui.add_folder("View", expand_by_default=False):
            self._scene.create_scene_gui(camera_distance=session.distance, camera_azimuth=135)

        self._recent: deque[np.ndarray] = deque(maxlen=max(round(_AVERAGED / session.seconds), 1))
        self._due, self._steps, self._falls = monotonic(), 0, 0

    def frame(self) -> float:
        """Returns the seconds that are left until the next."""
        session, end = self._session, monotonic() + _FRAME
        while not self._clicks.empty():
            self._clicks.get()()
        if session.ground and session.ground != (chosen := (self._kind.value, self._step.value)):
            session.ground = chosen
            session.reset()
        command = np.array([lever.value for lever in self._levers], float)
        self._due = max(self._due, monotonic() - _FRAME)  # A slow env does not catch up.
        while self._due < end and monotonic() < end and not self._paused.value:
            self._due, self._steps = self._due + session.seconds, self._steps + 1
            if session.step(command):
                self._tell_of_fall()
            self._recent.append(session.achieved)
        self._push.disabled = self._paused.value
        self._commanded.value = _listed(command)
        self._achieved.value = _listed(np.mean(self._recent or [np.zeros(3)], axis=0))
        self._status.value = f"{self._steps * session.seconds:.1f} s; falls: {self._falls}"
        self._scene.update_from_mjdata(session.data)
        self._marks.update()
        return max(end - monotonic(), 0)

    def _stop(self) -> None:
        for lever in self._levers:
            lever.set(0)

    def _shove(self, strength: float) -> None:
        if not self._paused.value:
            self._session.push(strength)

    def _reset(self) -> None:
        self._session.reset()
        self._recent.clear()
        self._steps = self._falls = 0

    def _tell_of_fall(self) -> None:
        self._falls += 1
        text = f"The episode ended at {self._steps * self._session.seconds:.1f} s, and began again."
        for client in self._server.get_clients().values():
            client.add_notification("It fell", text, auto_close_seconds=4, color="red")


class _Lever:
    """A number to type or to drag, within its ends."""

    def __init__(
        self,
        gui: "GuiApi",
        label: str,
        low: float,
        high: float,
        first: float = 0,
        step: float = 0.01,
        is_on: bool = True,
    ) -> None:
        self.value, self._low, self._high = float(first), float(low), float(high)
        is_off = not is_on or low == high
        self._box = gui.add_text(label, f"{first:g}", disabled=is_off)
        self._slider = gui.add_slider(
            "", self._low, self._high, step, self.value, disabled=is_off, visible=low < high
        )
        dead_zone = _DEAD_ZONE * max(-low, high) if low < 0 else 0

        # These are coroutines so that they run in order. With no client, the change is our own.
        async def typed(event: "GuiEvent") -> None:
            with contextlib.suppress(ValueError):  # It is not a number yet.
                number = float(self._box.value.replace("\N{MINUS SIGN}", "-").replace(",", "."))
                if event.client and not math.isnan(number):
                    self._slider.value = self._within(number)

        async def dragged(event: "GuiEvent") -> None:
            number = self._slider.value
            if event.client:
                self._box.value = f"{self._within(number if abs(number) > dead_zone else 0):g}"

        self._box.on_update(typed)
        self._slider.on_update(dragged)

    def set(self, number: float) -> None:
        self._box.value, self._slider.value = f"{number:g}", self._within(number)

    def _within(self, number: float) -> float:
        self.value = round(min(max(float(number), self._low), self._high), 6)
        return self.value


class _Marks:
    """What was taken for a robot's front and for its feet, so that a mistake shows."""

    def __init__(self, scene: "SceneApi", session: Session) -> None:
        self._session, robot = session, session.remote.robot
        size = robot.length if robot else session.distance / 4
        start = robot.centre + 0.4 * size * robot.axes[:, 2] if robot else np.zeros(3)
        # Under this frame, a position is in the world, whatever the camera follows.
        self._arrow = scene.add_arrows(
            "/fixed_bodies/forward",
            np.array([[start, start + 1.4 * size * session.remote.forward]]),
            _ARROW,
            shaft_radius=0.03 * size,
            head_radius=0.1 * size,
            head_length=0.3 * size,
            visible=bool(robot or session.remote.has_speed),
        )
        self._feet = {
            site: scene.add_icosphere(f"/fixed_bodies/foot{site}", 0.12 * size, _FEET, opacity=0.7)
            for site in (robot.feet if robot else ())
        }

    def update(self) -> None:
        data, base = self._session.data, self._session.remote.base
        self._arrow.position, self._arrow.wxyz = data.xpos[base].copy(), data.xquat[base].copy()
        for site, ball in self._feet.items():
            ball.position = data.site_xpos[site].copy()


def _listed(values: np.ndarray) -> str:
    return ", ".join(f"{x:z.2f}" for x in values)
