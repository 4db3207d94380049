"""The least that a durable receiver can do: aiohttp and TLS, a write, and an fsync."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aiohttp import web

from falkor_torch.crypto import Identity
from falkor_torch.network import trust
from falkor_torch.network.address import Address
from testbed.cluster import CONTEXT, free_port, wait_until_listening


@contextmanager
def running(identity: Identity, folder: Path) -> Iterator[str]:
    """Give the address of a sink in a process of its own."""
    address = f"127.0.0.1:{free_port()}"
    process = CONTEXT.Process(target=_serve, args=(identity, address, folder), daemon=True)
    process.start()
    try:
        wait_until_listening(address, process)
        yield address
    finally:
        process.kill()
        process.join()


def _serve(identity: Identity, address: str, folder: Path) -> None:
    """Write each body to a file of its own, and answer once that is on the disk."""

    async def take(request: web.Request) -> web.Response:
        with (folder / request.match_info["name"]).open("wb", buffering=0) as file:
            async for piece in request.content.iter_any():
                file.write(piece)
            await asyncio.to_thread(os.fsync, file.fileno())
        return web.Response()

    app = web.Application()
    app.router.add_put("/v1/{name}", take)
    listener, context = Address.parse(address).bind(), trust.serving_context(identity)
    web.run_app(app, sock=listener, ssl_context=context, print=None, access_log=None)
