"""Serving one scene to the browser of the user who has started the command, and to nobody else.

Any program on this machine can reach the port, and any web site can make a browser send requests to
it. So every path begins with a secret token, and the Host and the Origin must be this server's.
"""

import asyncio
import os
import secrets
import socket
import sys
import threading
import webbrowser
from contextlib import suppress
from importlib import resources

import numpy as np
from aiohttp import web
from aiohttp.typedefs import Handler

from rangeseg.common.errors import UserError
from rangeseg.common.text import say
from rangeseg.modules.labelling.page.scene import Place, Scene

LOOPBACK = "127.0.0.1"
# A lasso sends a bit for each of the most points that a scan may have.
MAX_REQUEST_BYTES = 2_000_000
TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def listening(port: int) -> socket.socket:
    """Take a port on loopback, or any free one for 0."""
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise UserError(f"the port {port} is not free. Choose another --port.") from error


class Server:
    """Answers one request at a time, so that each sees all that the one before has done."""

    def __init__(self, scene: Scene, listener: socket.socket) -> None:
        self.scene, self.listener = scene, listener
        port, self.token = listener.getsockname()[1], secrets.token_urlsafe(24)
        self.hosts = [f"{LOOPBACK}:{port}", f"localhost:{port}"]
        # Other users can read a browser's command line, so that gets a token that works only once.
        self.invitation: str | None = secrets.token_urlsafe(24)
        self.finished = asyncio.Event()
        static = resources.files(__package__).joinpath("static")
        self.files = {file.name: file.read_bytes() for file in static.iterdir()}

    def run(self, *, browser: bool) -> None:
        """Print the page's address, and serve it until the user finishes there or by Ctrl-C."""
        say(f"The page is at http://{self.hosts[0]}/{self.token}/\nFinish there, or with Ctrl-C.")
        # Without a screen, Python would start a text browser in this terminal.
        screens = {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}
        if browser and (sys.platform != "linux" or any(map(os.environ.get, screens))):
            address = f"http://{self.hosts[0]}/{self.invitation}/"
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        with suppress(KeyboardInterrupt):
            asyncio.run(self._serve())

    async def _serve(self) -> None:
        app = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[self._guard])
        app.router.add_get(f"/{self.token}/{{name:[^/]*}}", self._get)
        app.router.add_post(f"/{self.token}/{{name:act|finish}}", self._post)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.SockSite(runner, self.listener).start()
            await self.finished.wait()
        finally:
            await runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        host, token = request.headers.get("Host"), request.raw_path[1:].partition("/")[0]

        def has(secret: str | None) -> bool:
            return bool(secret) and token.isascii() and secrets.compare_digest(token, str(secret))

        if host not in self.hosts or request.headers.get("Origin") not in (None, f"http://{host}"):
            raise web.HTTPForbidden(text="This page answers only to its own address.")
        if has(self.invitation):
            self.invitation = None
            raise web.HTTPFound(f"/{self.token}/")
        if not has(self.token):
            raise web.HTTPForbidden(text="Open the whole address that rangeseg has printed.")
        try:
            response = await handler(request)
        except UserError as error:
            response = web.json_response({"error": str(error)}, status=400)
        response.headers.update(HEADERS)
        return response

    def _place(self, request: web.Request) -> Place:
        frame = _number(request, "frame") if "frame" in request.query else None
        tile = _number(request, "tile") if "tile" in request.query else self.scene.first_tile
        return self.scene.checked(tile, frame)

    async def _get(self, request: web.Request) -> web.Response:
        scene = self.scene
        match name := request.match_info["name"] or "index.html":
            case "state":
                return web.json_response(scene.state(self._place(request)))
            case "question":
                return web.json_response(scene.question(self._place(request)))
            case "dots":
                return web.Response(body=scene.dots(self._place(request)).packed())
            case "colours":
                return web.Response(body=scene.colours(self._place(request)).packed())
            case "taken":
                raw_id = _number(request, "id") if "id" in request.query else None
                mask = scene.taken_by(self._place(request), _number(request, "dot"), raw_id)
                return web.Response(body=np.flatnonzero(mask).astype("<u4").tobytes())
        if name not in self.files:
            raise web.HTTPNotFound
        kind = TYPES[name.rpartition(".")[2]]
        return web.Response(body=self.files[name], content_type=kind, charset="utf-8")

    async def _post(self, request: web.Request) -> web.Response:
        content = await request.read()
        if request.match_info["name"] == "finish":
            self.finished.set()
            return web.json_response({})
        return web.json_response(self.scene.state(self.scene.act(self._place(request), content)))


def _number(request: web.Request, name: str) -> int:
    if not ((text := request.query.get(name, "")).isdecimal() and len(text) < 10):
        raise UserError(f"the request needs a number for its {name}.")
    return int(text)
