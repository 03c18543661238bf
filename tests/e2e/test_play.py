"""`surefoot play`, in a real browser."""

import contextlib
import io
import re
import shutil
import signal
import socket
import threading
from importlib.metadata import version

import numpy as np
import pytest
from commands import ROOT, Forked, train
from legged import LEGS, edited
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from surefoot.cli import main
from surefoot.upstream.viser import local_server

expect.set_options(timeout=60_000)


@contextlib.contextmanager
def forwarded(port):
    """Yields another port that leads to it, as `ssh -L` gives."""

    def pump(source, sink):
        with contextlib.suppress(OSError):
            while chunk := source.recv(1 << 16):
                sink.sendall(chunk)

    def serve():
        with contextlib.suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=pump, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1]


@contextlib.contextmanager
def playing(*arguments, through=contextlib.nullcontext, host="127.0.0.1"):
    """Yields the page and the port. The command must then end cleanly on Ctrl-C."""
    chromium = shutil.which("chromium")
    if not chromium:  # `.ci/run` installs it.
        pytest.skip("needs chromium on the PATH")
    with Forked(["play", *arguments, "--port", 0]) as command, sync_playwright() as playwright:
        command.wait_for(lambda: "Ctrl-C stops" in command.output)
        port, asked = int(re.search(r"http://127\.0\.0\.1:(\d+)", command.output)[1]), []
        flags = ["--disable-background-networking", "--enable-unsafe-swiftshader"]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        # Few pixels, since they are drawn in software.
        page = browser.new_page(viewport={"width": 1000, "height": 500}, device_scale_factor=0.25)
        page.set_default_timeout(60_000)
        page.on("request", lambda request: asked.append(request.url))
        with through(port) as outer:
            page.goto(address := f"http://{host}:{outer}")
            yield page, port
        assert all(x.startswith((address, "blob:", "data:")) for x in asked), asked
        command.send_signal(signal.SIGINT)
        command.finish()


def field(page, label):
    return page.locator(f"xpath=//label[.='{label}']/following::input[not(@type='hidden')][1]")


def click(page, name):
    found = page.get_by_role("checkbox").first if name == "Pause" else button(page, name)
    found.dispatch_event("click")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def middles(page):
    """Of the trunk, the arrow and the marks of the feet, in pixels, once all are drawn."""
    for _ in range(60):
        pixels = np.array(Image.open(io.BytesIO(page.screenshot())), int)[:, :165, :3]
        red, green, blue = pixels.transpose(2, 0, 1)
        orange = (red - blue > 60) & (green > blue)
        masks = orange, (blue - red > 50) & (green > red), (red - green > 50) & (blue - green > 40)
        if all(mask.sum() > 3 for mask in masks):
            return [np.argwhere(mask).mean(axis=0) for mask in masks]
    pytest.fail(f"The pixels of each: {[mask.sum() for mask in masks]}")


def test_commands_are_typed_dragged_and_stopped_through_a_forwarded_port():
    run = ROOT / "tests/fixtures/run_v2_walking"
    with playing(run, through=forwarded, host="localhost") as (page, port):
        forward, commanded = field(page, "Forward (m/s)"), field(page, "Commanded")
        expect(commanded).to_have_value("0.00, 0.00, 0.00")
        for typed, taken in (("0.5", "0.50"), ("-0.3", "-0.30"), ("5", "0.99"), ("0,4", "0.40")):
            forward.select_text()
            forward.press_sequentially(typed, delay=50)
            expect(commanded).to_have_value(f"{taken}, 0.00, 0.00")
        expect(field(page, "Achieved")).to_have_value(re.compile(r"^0\.[34]"))

        expect(page.locator(".mantine-NumberInput-root").first).to_be_hidden()
        box = page.locator(".mantine-Slider-track").first.bounding_box()
        for share, taken in ((0.9, r"0\.[78]\d"), (0.52, r"0\.00")):
            page.mouse.click(box["x"] + share * box["width"], box["y"] + box["height"] / 2)
            expect(commanded).to_have_value(re.compile(f"^{taken},"))
        expect(forward).to_have_value("0")

        field(page, "Turn (rad/s)").fill("1")
        expect(commanded).to_have_value("0.00, 0.00, 1.00")
        click(page, "Stop")
        expect(commanded).to_have_value("0.00, 0.00, 0.00")
        expect(field(page, "Turn (rad/s)")).to_have_value("0")

        clock = field(page, "Time")
        expect(clock).to_have_value(re.compile("falls: 0"))
        field(page, "Shove (m/s)").fill("3")
        for _ in range(100):  # A push takes a random direction, and not all knock it over.
            click(page, "Push")
            if "falls: 0" not in clock.input_value():
                break
        expect(page.get_by_text("It fell").first).to_be_attached()

        click(page, "Pause")
        expect(button(page, "Push")).to_be_disabled()
        click(page, "Reset")
        expect(clock).to_have_value("0.0 s; falls: 0")
        for _ in range(5):
            click(page, "Push")
        click(page, "Pause")
        expect(clock).to_have_value(re.compile(r"^([2-9]|\d\d+)\.\d s; falls: 0"))
        with pytest.raises(ConnectionRefusedError):  # As it would not be, on all addresses.
            socket.create_connection(("127.0.0.2", port), 5)


def test_the_page_shows_a_wrong_front_and_wrong_feet_and_follows_the_robot(tmp_path):
    ball = '<body name="ball" pos="9 9 .1"><freejoint/><geom size=".1"/></body>'
    changes = ("<worldbody>", f"<worldbody>{ball}", 'qpos="', 'qpos="9 9 .1 1 0 0 0 ')
    robot = edited(tmp_path, *changes, '"trunk"', '"&lt;i&gt;trunk"')
    key, seen = "--config.env_overrides", []
    thighs = ",".join(f"{leg}_thigh" for leg in LEGS)
    for wrong in ([], [f"{key}.forward=-x", f"{key}.feet={thighs}"]):
        with playing("--config", "joystick_ppo", f"{key}.xml={robot}", *wrong) as (page, _):
            front = "-x" if wrong else "x"
            expect(page.get_by_text(f"facing along {front} of <i>trunk")).to_be_attached()
            expect(field(page, "Forward (m/s)")).to_be_disabled()  # There is no policy.
            click(page, "Pause")
            click(page, "Reset")
            expect(field(page, "Time")).to_have_value("0.0 s; falls: 0")
            trunk, arrow, feet = middles(page)  # From the ball, they would be too small to see.
            seen.append((arrow - trunk, feet - trunk))
    (arrow, feet), (wrong_arrow, wrong_feet) = seen
    assert np.abs(arrow - wrong_arrow).max() > 10 and feet[0] > wrong_feet[0] + 4


def test_a_run_that_was_trained_on_warp_plays(tmp_path):
    puck = f"{ROOT}/tests/pucks.py:Puck"
    train(tmp_path, "ppo", env=puck, impl="warp", num_timesteps=640, num_evals=2)
    with playing(tmp_path, "--trust", puck.partition(":")[0]) as (page, _):
        field(page, "Sideways (m/s)").fill("-7")
        expect(field(page, "Commanded")).to_have_value("0.00, -1.00, 0.00")
        expect(field(page, "Achieved")).not_to_have_value("0.00, 0.00, 0.00")


def test_an_env_with_no_command_has_no_sliders_for_one():
    with playing("--config", "BoxDrop") as (page, _):
        expect(field(page, "Time")).to_have_value(re.compile("falls: [1-9]"))
        expect(page.get_by_text("Forward")).to_have_count(0)


def test_play_refuses_what_it_cannot_show(capsys):
    for arguments, message in (
        ([], "either a run, or --config"),
        (["--config", f"{ROOT}/tests/toys.py:Slider", "--port=0"], "an `mj_model`"),
    ):
        assert main(["play", *arguments]) == 2 and message in capsys.readouterr().err


def test_a_busy_port_is_refused_before_the_env_is_built(capsys, monkeypatch):
    monkeypatch.delattr("surefoot.train.launch.env_of_config")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["play", "--config", "BoxDrop", f"--port={taken.getsockname()[1]}"]) == 2
    assert "is in use" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("host", "origin", "is_accepted"),
    [
        ("localhost:9000", "http://localhost:9000", True),  # Through a forwarded port.
        ("127.0.0.1:9000", "https://site.invalid", False),
        ("127.0.0.1:9000", "http://127.0.0.1:3000", False),
        ("127.0.0.1:9000", "null", False),
        ("site.invalid:9000", "http://site.invalid:9000", False),  # A name that points here.
    ],
)
def test_play_takes_a_connection_only_from_its_own_page(host, origin, is_accepted):
    server = local_server(0)
    refused = contextlib.nullcontext() if is_accepted else pytest.raises(InvalidStatus, match="403")
    try:
        with socket.create_connection(("127.0.0.1", server.get_port()), 5) as sock, refused:
            protocol = f"viser-v{version('viser')}"
            with connect(f"ws://{host}", sock=sock, origin=origin, subprotocols=[protocol]) as page:
                assert page.recv(30)
    finally:
        server.stop()
