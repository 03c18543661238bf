"""A viser server that only its own page, on this machine, can use, and mjviser's camera."""

import contextlib
import importlib
from collections.abc import Callable
from http import HTTPStatus
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from surefoot.upstream.patching import replaced

if TYPE_CHECKING:
    from mjviser import ViserMujocoScene
    from viser import ViserServer
    from websockets.asyncio.server import ServerConnection
    from websockets.http11 import Request, Response

HOST = "127.0.0.1"
_LOCAL_NAMES = (HOST, "localhost", "::1")
_Answer = Callable[["ServerConnection", "Request"], "Response | None"]


def local_server(port: int) -> "ViserServer":
    import viser

    class LocalServer(viser.ViserServer):
        def request_share_url(self, verbose: bool = True) -> None:
            """Any page that connects could otherwise have it open a tunnel to the internet."""

    module = importlib.import_module("websockets.asyncio.server")
    serve = module.serve

    def guarded(*args: object, process_request: _Answer, **options: Any) -> object:
        def answer(connection: "ServerConnection", request: "Request") -> "Response | None":
            if _is_from_own_page(request):
                return process_request(connection, request)
            return connection.respond(HTTPStatus.FORBIDDEN, f"Open this page at {HOST}.\n")

        return serve(*args, process_request=answer, **options)

    # The constructor returns once it serves. It prints a banner, which `verbose` does not turn off.
    with replaced(module, "serve", guarded), contextlib.redirect_stdout(None):
        return LocalServer(HOST, port, verbose=False)


def track(scene: "ViserMujocoScene", body: int) -> None:
    """It has no way to choose, and would follow the first body that can move."""
    scene.camera_tracking_enabled, scene._tracked_body_id = True, body


def _is_from_own_page(request: "Request") -> bool:
    """Any port will do, since it may be forwarded. Another name may be a site's, pointed here."""
    host = request.headers.get("Host", "")
    origin = request.headers.get("Origin", f"http://{host}")  # Only browsers send one.
    return origin == f"http://{host}" and urlsplit(origin).hostname in _LOCAL_NAMES
