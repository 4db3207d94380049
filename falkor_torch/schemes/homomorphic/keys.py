"""What a client keeps between rounds, and the rule that none of it serves twice."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from falkor_torch import crypto
from falkor_torch.crypto import agreement
from falkor_torch.errors import ArgumentError, ProtocolError
from falkor_torch.parties import Expect, Program, Send
from falkor_torch.schemes.bodies import pack_table, table_bytes, unpack_table
from falkor_torch.schemes.member import Member
from falkor_torch.schemes.relay import check_addressed

GROUP_KEY = "group key"
_LEADER = 0
_MAX_PARCEL_BYTES = 2048


class Keys:
    """One client's secrets from one set-up. They live in one process, and end with an abort.

    A scheme adds its own. The group key is known to all clients, and not to the server.
    """

    def __init__(self, group_key: bytes) -> None:
        self._group_key = group_key
        self._process = os.getpid()
        self._next_round: int | None = 0

    def shared(self, me: Member, purpose: str) -> bytes:
        """Return a seed that all clients share, for one purpose in this phase."""
        return agreement.derive(self._group_key, me.label(f"{purpose} in round {me.round}"))

    @contextmanager
    def spend(self, me: Member) -> Iterator[None]:
        """Run a round, if it is the next. Unless it ends well, no other can follow."""
        if self._process != os.getpid():
            raise ProtocolError("these keys are the parent process's; set up again in this one")
        if self._next_round is None:
            raise ProtocolError("a round on these keys was aborted or is unfinished; set up again")
        if me.round != self._next_round:
            raise ProtocolError(
                f"the next round is {self._next_round:,}, not {me.round:,}: each runs once, in "
                "order, so that no mask is used twice"
            )
        if me.round >= me.setting.rounds:
            raise ProtocolError(
                f"these keys were made for {me.setting.rounds:,} rounds, which are over; "
                "set up again, and ask for more rounds"
            )
        self._next_round = None
        try:
            yield
        except BaseException:
            self.__dict__ = {"_process": self._process, "_next_round": None}
            raise
        self._next_round = me.round + 1

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(
            "a copy of a client's keys would repeat its masks; set up again instead"
        )


def receive_group_key(me: Member) -> Program[bytes]:
    """Return the key that client 0 draws, seals to each client's identity, and signs."""
    crypto.check_vouched(me.directory, me.trust | {me.identity.public})
    # Clients that disagree on what they add must not get as far as adding it.
    setting = me.setting
    context = me.label(f"{GROUP_KEY} {setting.clients} {setting.length} {setting.rounds}")
    key = me.secret()
    if me.id == _LEADER:
        sealed = {client: me.directory[client].seal(key, context) for client in setting.everyone}
        parcels = {c: me.identity.sign(context + box) + box for c, box in sealed.items()}
        yield me.tell(GROUP_KEY, pack_table(parcels))
    parcel = bytes((yield from me.hear(GROUP_KEY, _MAX_PARCEL_BYTES)))
    signature, box = parcel[: crypto.SIGNATURE_BYTES], parcel[crypto.SIGNATURE_BYTES :]
    if not crypto.verify(me.directory[_LEADER].signing_key, signature, context + box):
        raise ProtocolError(
            f"the group key is not signed by client {_LEADER} for this run; check that all "
            "parties have the same directory and settings"
        )
    received = me.identity.unseal(box, context)
    # Two runs may have one context, and no sum opens without the leader.
    if me.id == _LEADER and not secrets.compare_digest(received, key):
        raise ProtocolError("the server passed on the group key of another run")
    return received


def relay_group_key(me: Member) -> Program[None]:
    """As the server, pass each client its parcel."""
    clients = me.setting.clients
    inbox = yield Expect(GROUP_KEY, [_LEADER], table_bytes(clients, _MAX_PARCEL_BYTES))
    parcels = unpack_table(inbox[_LEADER], clients)
    check_addressed(parcels, me.setting.everyone)
    yield Send(GROUP_KEY, parcels)
