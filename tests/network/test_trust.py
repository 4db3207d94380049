"""A service's TLS settings."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import falkor_torch as ft
from falkor_torch.network import trust


def test_a_service_proves_itself_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in conda's builds of Python
    identity = ft.Identity.generate()
    serving, calling = trust.serving_context(identity), trust.calling_context(identity.public)
    near, far = socket.socketpair()
    with ThreadPoolExecutor(1) as pool:
        accepted = pool.submit(serving.wrap_socket, far, server_side=True)
        with calling.wrap_socket(near) as caller, accepted.result() as service:
            service.sendall(b"hello")
            assert caller.recv(5) == b"hello"
