"""The least that a durable receiver can do: aiohttp and TLS, a write, and an fsync."""

import asyncio
import os
from pathlib import Path

from aiohttp import web

from falkor_torch.crypto import Identity
from falkor_torch.network import trust
from falkor_torch.network.address import Address


def serve(identity: Identity, address: str, folder: Path) -> None:
    """Write each body to a file of its own, and answer once that is on the disk."""

    async def take(request: web.Request) -> web.Response:
        with (folder / request.match_info["nonce"]).open("wb", buffering=0) as file:
            async for piece in request.content.iter_any():
                file.write(piece)
            await asyncio.to_thread(os.fsync, file.fileno())
        return web.Response()

    app = web.Application()
    app.router.add_put("/v1/rounds/{number}/uploads/{nonce}", take)
    listener, context = Address.parse(address).bind(), trust.serving_context(identity)
    web.run_app(app, sock=listener, ssl_context=context, print=None, access_log=None)
