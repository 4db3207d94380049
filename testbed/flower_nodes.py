"""Flower's own link state and in-memory grid, with the nodes' ClientApps run in this process."""

import os
import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import cast

from flwr.app import Context, Error, Message, RecordDict, UserConfig
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NOOP_FEDERATION_ID, TaskType
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.grid.inmemory_grid import InMemoryGrid

import falkor_torch as ft
from falkor_torch.storage import files


class Nodes(InMemoryGrid):
    """A grid whose nodes answer when their replies are pulled. Each message is serialised.

    Attributes:
        silent: Nodes that stay connected, and answer nothing.
        serialising: The seconds spent on that so far.
    """

    def __init__(self, app: ClientApp, node_configs: Iterable[UserConfig]) -> None:
        federation = NoOpFederationManager()
        super().__init__(
            LinkStateFactory(FLWR_IN_MEMORY_DB_NAME, federation, ObjectStoreFactory()), 0
        )
        run = self.state.create_run(
            None, None, None, {}, NOOP_FEDERATION_ID, None, None, TaskType.SERVER_APP
        )
        self.set_run(*self.state.get_run_info(run_ids=[run]))
        TaskIdentity.run_id, TaskIdentity.node_id = run, SUPERLINK_NODE_ID
        TaskIdentity.task_id = cast(int, self.run.primary_task_id)
        self.app = app
        self.contexts: dict[int, Context] = {}
        self.silent: set[int] = set()
        self.serialising = 0.0
        self._destinations: dict[str, int] = {}
        for config in node_configs:
            self.connect(config)

    def connect(self, config: UserConfig) -> int:
        """Add a node, and return its id."""
        node = self.state.create_node("owner", "owner", os.urandom(32), heartbeat_interval=3600)
        self.state.acknowledge_node_heartbeat(node, 3600)
        self.contexts[node] = Context(self.run.run_id, node, config, RecordDict(), {})
        return node

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Store them in the link."""
        listed = list(messages)
        ids = super().push_messages(listed)
        self._destinations |= {m.metadata.message_id: m.metadata.dst_node_id for m in listed}
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Let the nodes that were asked answer first."""
        ids = list(message_ids)
        for node in {self._destinations[each] for each in ids} - self.silent:
            for message in self.state.get_message_ins(node, None):
                self.state.store_message_res(self.answer(message))
        return super().pull_messages(ids)

    def answer(self, message: Message) -> Message:
        """Do what a SuperNode does with a message."""
        try:
            context = self.contexts[message.metadata.dst_node_id]
            reply = self.app(self._sent(message, message.metadata.message_id), context)
        except Exception as error:
            reply = Message(
                Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(error)), reply_to=message
            )
        return self._sent(reply, str(uuid.uuid4()))

    def _sent(self, message: Message, message_id: str) -> Message:
        start = time.perf_counter()
        with no_object_id_recompute():
            root = message.object_id
            parts = {key: each.deflate() for key, each in get_all_nested_objects(message).items()}
        copy = cast(Message, inflate_object_from_contents(root, parts))
        copy.metadata.__dict__["_message_id"] = message_id
        self.serialising += time.perf_counter() - start
        return copy


def node_configs(
    folder: Path, clients: int, helpers: int, min_clients: int = 2
) -> tuple[list[UserConfig], list[UserConfig]]:
    """Write keys and rosters, and return the `node_config` of each client and each helper."""

    def keygen(name: str) -> str:
        identity = ft.Identity.generate()
        files.write_whole(folder / f"{name}.key", identity.to_buffers(), replace=True)
        (folder / f"{name}.pub").write_bytes(identity.public.to_bytes())
        return identity.id.hex()

    roster = "".join(f"{keygen(f'client-{i}')}\n" for i in range(clients))
    for i in range(helpers):
        keygen(f"helper-{i}")
        (folder / f"roster-{i}").write_text(roster)
    pins = ",".join(f"{folder}/helper-{i}.pub" for i in range(helpers))
    return [
        {"partition-id": i, "falkor-key": f"{folder}/client-{i}.key", "falkor-helpers": pins}
        for i in range(clients)
    ], [
        {
            "falkor-key": f"{folder}/helper-{i}.key",
            "falkor-roster": f"{folder}/roster-{i}",
            "falkor-store": f"{folder}/store-{i}.sqlite",
            "falkor-min-clients": min_clients,
        }
        for i in range(helpers)
    ]
