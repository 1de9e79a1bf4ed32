"""Serve engines' names over HTTP, with the routes of Mooncake's metadata server.

Everything is kept in memory: running engines publish their names again after a restart.
There is no authentication, so listen only on a network that you trust.
"""

import argparse
import asyncio
import signal
import socket

from pyxfer._extras import require


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="where to listen (default %(default)s)")
    parser.add_argument(
        "--port", type=int, default=8080, help="0 takes a free one (default %(default)s)"
    )


def main(args: argparse.Namespace) -> int:
    require("aiohttp", "server", "the metadata server")
    if not 0 <= args.port <= 65535:
        raise ValueError(f"--port is {args.port}, but must be from 0 to 65535")
    try:
        asyncio.run(_serve(args.host.strip().strip("[]") or "127.0.0.1", args.port))
    except socket.gaierror as error:
        raise ValueError(
            f"--host is {args.host!r}, but must be a name or an IP address of this host, with "
            f"the port in --port: {error.strerror}"
        ) from None
    return 0


async def _serve(host: str, port: int) -> None:
    from aiohttp import web

    values: dict[str, bytes] = {}

    async def handle(request: web.Request) -> web.Response:
        key = request.query.get("key", "").strip()
        if not key:
            raise web.HTTPBadRequest(text="give a key, as in /metadata?key=KEY")
        if request.method == "PUT":
            body = await request.read()
            if "rpc_meta" in key and key in values:
                raise web.HTTPBadRequest(text="that name is taken")
            values[key] = body
        elif key not in values:
            raise web.HTTPNotFound(text="no such key")
        elif request.method == "DELETE":
            del values[key]
        else:
            return web.Response(body=values[key], content_type="application/json")
        return web.Response()

    application = web.Application()
    application.add_routes(
        web.route(verb, "/metadata", handle) for verb in ("GET", "PUT", "DELETE")
    )
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    runner = web.AppRunner(application, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        shown = f"[{host}]" if ":" in host else host
        print(f"Serving http://{shown}:{runner.addresses[0][1]}/metadata", flush=True)
        await stop.wait()
    finally:
        await runner.cleanup()
