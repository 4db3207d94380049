"""One caller and one service, on loopback."""

import asyncio
import socket

import pytest

import falkor_torch as ft
from falkor_torch.network import Address
from falkor_torch.network.remote import Caller, Remote
from falkor_torch.network.service import Limits, Service


def converse(handler, conversation):
    async def run():
        me, realm = ft.Identity.generate(), bytes(32)
        service, listener = Service(me, realm, Limits()), socket.create_server(("127.0.0.1", 0))
        service.route("PUT", "/x", handler)
        address = Address(*listener.getsockname())
        async with service.listening(listener), Caller(me, realm) as caller:
            await conversation(Remote(caller, "the service", me.public, address))

    asyncio.run(run())


@pytest.mark.parametrize("reply", [b"", bytes(100_000)], ids=["short", "long"])
def test_a_connection_with_an_unread_body_carries_no_other_request(reply):
    callers = []

    async def ignore_body(call):
        callers.append(call.request.get_extra_info("peername"))
        return [reply]

    async def ask_twice(remote):
        for body in (bytes(200_000), b"small"):
            assert await remote.request("PUT", "/x", [body], limit=len(reply)) == reply

    converse(ignore_body, ask_twice)
    assert len(set(callers)) == len(callers) == 2


def test_a_fault_of_the_service_is_worth_a_retry():
    async def fail(call):
        raise MemoryError

    async def ask(remote):
        with pytest.raises(ft.NetworkError, match="500"):
            await remote.request("PUT", "/x")

    converse(fail, ask)
