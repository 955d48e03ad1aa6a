"""Serves the page to this machine's browser, and passes its orders to its workers."""

import asyncio
import contextlib
import errno
import json
import signal
import socket
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Callable
from pathlib import Path
from typing import Any

from aiohttp import WSMsgType, web
from aiohttp.typedefs import Handler

from normlab.core.errors import InputError, NormlabError
from normlab.play.page import render_play
from normlab.play.settings import LONGEST_TEXT, parse_order
from normlab.play.tabs import Workshop
from normlab.reporting.figure import require_chart_library
from normlab.reporting.page import vega_script

USUAL_PORT = 8765  # so that an address which a teacher hands out works on every machine
_MOST_BYTES = 8 * LONGEST_TEXT  # in one message
_HEADERS = {
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def serve(port: int | None, opens: bool, say: Callable[[str], None]) -> None:
    """Serve the page until Ctrl-C."""
    require_chart_library()
    with (
        _listening(port, say) as listener,
        tempfile.TemporaryDirectory(prefix="normlab-") as scratch,
        contextlib.suppress(KeyboardInterrupt),
    ):
        asyncio.run(_serve(listener, Path(scratch), opens, say))


def _listening(port: int | None, say: Callable[[str], None]) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", USUAL_PORT if port is None else port))
    except (OSError, OverflowError) as error:
        if port is None and getattr(error, "errno", None) == errno.EADDRINUSE:
            say(f"Port {USUAL_PORT} is in use, so this takes another.")
            return _listening(0, say)
        raise InputError(f"Cannot listen on port {port}: {error}. Choose another --port.") from None


async def _serve(
    listener: socket.socket, scratch: Path, opens: bool, say: Callable[[str], None]
) -> None:
    port, workshop, stopped = listener.getsockname()[1], Workshop(scratch), asyncio.Event()
    if sys.platform != "win32":
        for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(ending, stopped.set)
    runner = web.AppRunner(_application(workshop, port), access_log=None, shutdown_timeout=0.2)
    try:
        await workshop.open()
        await runner.setup()
        await web.SockSite(runner, listener).start()
        say(f"Play at {(address := f'http://127.0.0.1:{port}/')} and stop with Ctrl-C.")
        if opens:  # a terminal's browser would keep the server waiting
            threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
        await stopped.wait()
    finally:
        await runner.cleanup()
        await workshop.close()


def _application(workshop: Workshop, port: int) -> web.Application:
    names = ("127.0.0.1", "localhost")
    hosts = {f"{name}:{port}" for name in names} | set(names if port == 80 else ())

    @web.middleware
    async def only_its_own_page(request: web.Request, handler: Handler) -> web.StreamResponse:
        """Any site that is open in the browser can send requests to this address."""
        host, origin = request.headers.get("Host"), request.headers.get("Origin")
        if host not in hosts:
            raise web.HTTPForbidden(text=f"Open http://127.0.0.1:{port}/, and no other name.")
        is_foreign = request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
        is_link = request.path == "/" and request.headers.get("Sec-Fetch-Dest") == "document"
        if origin not in (None, f"http://{host}") or (is_foreign and not is_link):
            raise web.HTTPForbidden(text="normlab play answers only its own page.")
        response = await handler(request)
        if not response.prepared:
            response.headers.update(_HEADERS)
        return response

    async def page(_: web.Request) -> web.Response:
        return web.Response(text=render_play(), content_type="text/html")

    async def charts(_: web.Request) -> web.Response:
        return web.Response(text=vega_script(), content_type="text/javascript")

    async def kept(request: web.Request) -> web.FileResponse:
        for folder in workshop.kept[int(request.match_info["number"]) :][:1]:
            if (path := (folder / request.match_info["name"]).resolve()).is_relative_to(folder):
                return web.FileResponse(path)
        raise web.HTTPNotFound

    async def connect(request: web.Request) -> web.WebSocketResponse:
        connection = web.WebSocketResponse(heartbeat=20, max_msg_size=_MOST_BYTES, compress=False)
        await connection.prepare(request)
        await _converse(workshop, connection)
        return connection

    application = web.Application(middlewares=[only_its_own_page])
    application.router.add_get("/", page)
    application.router.add_get("/vega.js", charts)
    application.router.add_get("/runs", connect)
    application.router.add_get(r"/kept/{number:\d{1,9}}/{name:[\w./-]+}", kept)
    return application


async def _converse(workshop: Workshop, connection: web.WebSocketResponse) -> None:
    async def send(news: dict[str, Any]) -> None:
        with contextlib.suppress(ConnectionError):
            await connection.send_json(news)

    try:
        async with workshop.new_tab(send) as tab:
            async for message in connection:
                order = None
                try:
                    if message.type is WSMsgType.TEXT:
                        await tab.carry_out(parse_order(order := json.loads(message.data)))
                except (NormlabError, json.JSONDecodeError) as error:
                    about = order if isinstance(order, dict) else {}
                    about = {name: about.get(name) for name in ("do", "side", "run")}
                    kind = "stopped" if about["do"] == "start" else "refused"
                    await send({"kind": kind, "text": str(error), **about})
    except InputError as error:
        await send({"kind": "cutOff", "text": str(error)})
        await connection.close()
