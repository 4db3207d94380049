"""The ServerApp's dealings with the SuperNodes that are the job's other servers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from falkor_torch.aggregation import Cohort, Job, Share, Ticket
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.crypto import PublicIdentity
from falkor_torch.errors import ProtocolError
from falkor_torch.flower import messages
from falkor_torch.flower.grid import Mailbox, polls
from falkor_torch.flower.log import logger
from falkor_torch.flower.messages import Step

SAMPLE_MORE = "raise the inner strategy's min_train_nodes and min_evaluate_nodes to that"
_SMALL_REPLIES_A_PULL = 1000


@dataclass
class _Helper:
    node: int
    roster: ClientSet
    min_clients: int
    tickets: dict[tuple[bytes, int], Ticket] = field(default_factory=dict)  # by job and round

    def __str__(self) -> str:
        return f"the helper on node {self.node}"


class Helpers:
    """Finds them, and asks for their tickets and shares. It trusts none: clients pin the keys."""

    def __init__(self, count: int, timeout: float) -> None:
        self._count = count
        self._timeout = timeout
        self._found: dict[PublicIdentity, _Helper] = {}
        self._stale = True
        self._clients: set[int] = set()
        self.nodes: set[int] = set()  # all that have ever been helpers
        self.run_digest = b""  # as they tell it, since Flower shows a strategy no run_config

    @property
    def identities(self) -> list[PublicIdentity]:
        """Their public keys, in an order that does not depend on who answered first."""
        return sorted(self._found, key=lambda identity: identity.id)

    @property
    def min_clients(self) -> int:
        """The smallest cohort that all of them unmask."""
        return max(helper.min_clients for helper in self._found.values())

    @property
    def max_clients(self) -> int:
        """The length of the shortest roster."""
        return min(len(helper.roster) for helper in self._found.values())

    def doubt(self) -> None:
        """Look for them anew next time: one may be back under another node id, or roster."""
        self._stale = True

    def note_client(self, node: int) -> None:
        """Spare a node the question of what it is."""
        self._clients.add(node)

    def find(self, grid: Grid) -> None:
        """Unless they are known and connected, ask each node what it is, until enough say so."""
        if not self._stale and {h.node for h in self._found.values()} <= set(grid.get_node_ids()):
            return
        logger.info("Falkor: looking for %d helper nodes", self._count)
        self._found, self._stale, fault = {}, True, ""
        mailbox, asked = Mailbox(grid, _SMALL_REPLIES_A_PULL), set[int]()
        for _ in polls(self._timeout):
            fresh = set(grid.get_node_ids()) - asked - self._clients
            mailbox.send(_query(node, messages.content(step=Step.INTRODUCTION)) for node in fresh)
            asked |= fresh
            for reply in mailbox.arrived():
                fault = self._note(reply) or fault
                if len(self._found) == self._count:
                    self._stale = False
                    return
        raise ProtocolError(
            f"only {len(self._found)} of {self._count} helper nodes answered within "
            f"{self._timeout:g} s; start each with its falkor-roster in --node-config{fault}"
        )

    def check_enough(self, clients: int) -> None:
        """Refuse a round that is too small for a helper."""
        for helper in self._found.values():
            if clients < helper.min_clients:
                raise ProtocolError(
                    f"only {clients:,} clients were sampled, and the falkor-min-clients of "
                    f"{helper} is {helper.min_clients:,}; {SAMPLE_MORE}"
                )

    def check_admitted(self, client: bytes) -> None:
        """Refuse a client for which a helper would refuse the whole cohort."""
        for helper in self._found.values():
            if client not in helper.roster:
                raise ProtocolError(f"its id {client.hex()} is not on the roster of {helper}")

    def tickets(self, grid: Grid, job: Job, number: int) -> list[Ticket]:
        """Return each one's ticket, and ask only those that did not send it with their share."""
        key, mailbox = (job.digest, number), Mailbox(grid, _SMALL_REPLIES_A_PULL)
        asked = [helper for helper in self._found.values() if key not in helper.tickets]
        request = messages.content(step=Step.TICKET, job=job.to_bytes(), round=number)
        mailbox.send(_query(helper.node, request) for helper in asked)
        for helper, reply in self._answers(mailbox, asked, "ticket"):
            helper.tickets[key] = Ticket.from_bytes(messages.field(reply, "ticket", bytes))
        return [helper.tickets.pop(key) for helper in self._found.values()]

    def ask(
        self, grid: Grid, job: Job, cohort: Cohort, enrolments: Sequence[list[bytes]]
    ) -> Mailbox:
        """Send each its enrolments, which are in the order of the job's servers, and the cohort."""
        mailbox, common = Mailbox(grid, 1), {"job": job.to_bytes(), "cohort": cohort.to_bytes()}
        mailbox.send(
            _query(
                self._found[key].node, messages.content(step=Step.SHARE, enrolments=own, **common)
            )
            for key, own in zip(job.servers, enrolments, strict=True)
            if key in self._found
        )
        return mailbox

    def shares(self, mailbox: Mailbox) -> list[Share]:
        """Wait for what `ask` asked for."""
        shares = []
        for helper, reply in self._answers(mailbox, self._found.values(), "share"):
            shares.append(messages.vector(reply, Share))
            helper.roster = _roster(reply)
            if sent := messages.field(reply, "ticket", bytes):
                ticket = Ticket.from_bytes(sent)
                helper.tickets[ticket.job_digest, ticket.number] = ticket
        return shares

    def _answers(
        self, mailbox: Mailbox, asked: Iterable[_Helper], wanted: str
    ) -> Iterator[tuple[_Helper, Message]]:
        """Yield the reply of each that was asked, or raise."""
        silent = {helper.node: helper for helper in asked}
        for reply in mailbox.replies(self._timeout):
            helper = silent.pop(reply.metadata.src_node_id, None)  # None if Flower speaks for it
            if helper is None or reply.has_error():
                reason = messages.reason(reply) if reply.has_error() else "another node replied"
                raise ProtocolError(f"{helper or 'a helper'} gave no {wanted}: {reason}")
            yield helper, reply
        if silent:
            raise ProtocolError(
                f"{next(iter(silent.values()))} gave no {wanted} within {self._timeout:g} s; "
                "a round needs every helper, so start it again"
            )

    def _note(self, reply: Message) -> str:
        """Take in an introduction, and return what was wrong with it."""
        node = reply.metadata.src_node_id
        try:
            if public := messages.field(reply, "helper", bytes):
                self.run_digest = messages.field(reply, "run_digest", bytes)
                helper = _Helper(node, _roster(reply), messages.field(reply, "min_clients", int))
                self._found[PublicIdentity.from_bytes(public)] = helper
                self.nodes.add(node)
            else:
                self.note_client(node)
        except ProtocolError as error:
            logger.warning("Falkor: %s cannot take part: %s", messages.sender(reply), error)
            return f". From {messages.sender(reply)}: {error}"
        return ""


def _query(node: int, content: RecordDict) -> Message:
    # The mod answers it, so an app needs no handler of its own.
    return Message(content, node, MessageType.TRAIN)


def _roster(reply: Message) -> ClientSet:
    return ClientSet(messages.field(reply, "roster", bytes))
