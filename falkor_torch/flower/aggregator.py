"""The ServerApp as the funnel and as one of the servers."""

from collections.abc import Iterable

import torch
from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from falkor_torch.aggregation import (
    Enrolment,
    Funnel,
    Result,
    Server,
    Upload,
    reconstruct,
)
from falkor_torch.aggregation.shared_steps import open_section
from falkor_torch.crypto import Identity
from falkor_torch.encoding import Layout, StateDict
from falkor_torch.errors import ArgumentError, IntegrityError, ProtocolError
from falkor_torch.flower import binding, messages, metrics
from falkor_torch.flower.helpers import SAMPLE_MORE, Helpers
from falkor_torch.flower.job_terms import JobTerms
from falkor_torch.flower.log import logger
from falkor_torch.flower.messages import Step


class Aggregator:
    """Runs the rounds of one job, for training or for evaluation.

    The job has room for just the clients that were sampled, so that the compact encoding is at its
    finest. A round that does not fit it starts another, within the same privacy budget.
    """

    def __init__(self, helpers: Helpers, terms: JobTerms, weight_key: str) -> None:
        self._helpers = helpers
        self._terms = terms
        self._weight_key = weight_key
        self._server: Server | None = None
        self._rounds_opened = 0

    def open(
        self, grid: Grid, number: int, template: StateDict, instructions: list[Message]
    ) -> "OpenRound":
        """Add the job and the round to the inner strategy's messages."""
        self._check_can_finish(len(instructions))
        server = self._server_for(self._terms.layout(template), len(instructions))
        job = server.job
        if job.needs_model and len(instructions[0].content.array_records) != 1:
            raise ArgumentError(
                'with privacy= and updates="models", clients must be sent the model as the only '
                "ArrayRecord; have the inner strategy send just that"
            )
        tickets = [server.ticket(number), *self._helpers.tickets(grid, job, number)]
        request = messages.content(
            step=Step.UPLOAD,
            job=job.to_bytes(),
            round=number,
            tickets=[ticket.to_bytes() for ticket in tickets],
            weight_key=self._weight_key,
            own_config=binding.differing_names(instructions),
        )
        for instruction in instructions:
            instruction.content = RecordDict({**instruction.content, **request})
        round_ = binding.round_of(instructions[0], job, self._helpers.run_digest)
        self._rounds_opened += 1
        sampled = [instruction.metadata.dst_node_id for instruction in instructions]
        return OpenRound(Funnel(round_), server, self._helpers, sampled)

    def _check_can_finish(self, clients: int) -> None:
        """Refuse a round before anyone trains for it in vain."""
        if clients < self._terms.min_clients:
            raise ProtocolError(
                f"only {clients:,} clients were sampled, and min_clients is "
                f"{self._terms.min_clients:,}; {SAMPLE_MORE}"
            )
        self._helpers.check_enough(clients)
        if self._terms.privacy is not None:
            self._terms.privacy.check_budget(self._rounds_opened)

    def _server_for(self, layout: Layout, clients: int) -> Server:
        others = self._helpers.identities
        if self._server:
            job = self._server.job
            is_same = job.layout == layout and list(job.servers[1:]) == others
            if is_same and clients <= job.max_clients:
                return self._server
        identity = Identity.generate()
        self._server = Server(
            self._terms.job(layout, [identity.public, *others], clients), identity
        )
        return self._server


class OpenRound:
    """The same memory, however many clients reply.

    Attributes:
        left_out: Why each sampled node is not in the sum so far.
    """

    def __init__(
        self, funnel: Funnel, server: Server, helpers: Helpers, sampled: Iterable[int]
    ) -> None:
        self.job = server.job
        self.left_out = dict.fromkeys(sampled, "it did not reply")
        self._funnel = funnel
        self._server = server
        self._helpers = helpers
        self._enrolments: list[list[bytes]] = [[] for _ in self.job.servers]
        self._last_fault = ""

    def add(self, replies: Iterable[Message]) -> None:
        """Sum the uploads. Any other reply costs only its own client."""
        room = torch.empty(self.job.words, dtype=torch.int64, device="cpu")  # new pages are slow
        for reply in replies:
            try:
                self._add(reply, room)
                self._helpers.note_client(reply.metadata.src_node_id)
            except ProtocolError as error:
                logger.warning("Falkor: %s was left out: %s", messages.sender(reply), error)
                self._leave_out(reply, str(error))
            del reply  # before the next is pulled

    def finish(self, grid: Grid) -> tuple[Result, metrics.Metrics]:
        """Collect the shares, and unmask the mean and the metrics."""
        total = self._funnel.close()
        if len(total.cohort) < self.job.min_clients:
            raise ProtocolError(
                f"only {len(total.cohort):,} clients sent an update, and min_clients is "
                f"{self.job.min_clients:,}; sample or connect more{self._last_fault}"
            )
        mailbox = self._helpers.ask(grid, self.job, total.cohort, self._enrolments)
        own = self._server.share(total.cohort)  # while the helpers compute theirs
        shares = [own, *self._helpers.shares(mailbox)]
        try:
            result = reconstruct(self.job, total, shares, model=self._funnel.round)
        except IntegrityError as error:
            if self.job.privacy is not None:
                raise
            raise IntegrityError(
                "most likely some client's values or example count do not fit the encoding, and it "
                "sent random words so as not to show itself; look in the nodes' own logs for the "
                f"cause and the cure. If none has that, {error}"
            ) from None
        if self.job.privacy is not None:
            return result, {}
        del result.mean[metrics.KEY]
        words = open_section(metrics.SECTION, total, shares).numpy()
        figures = metrics.unpack(words, result.clients, result.weight)
        if figures is None:
            logger.warning(
                "Falkor: the clients' metrics differ in names or lengths, so they have no mean; "
                "have each send the same, with NaN for what it lacks"
            )
        return result, figures or {}

    def _leave_out(self, reply: Message, reason: str) -> None:
        self._last_fault = f". Last, {messages.sender(reply)} was left out: {reason}"
        if (node := reply.metadata.src_node_id) in self.left_out:
            self.left_out[node] = reason

    def _add(self, reply: Message, room: torch.Tensor) -> None:
        upload = messages.vector(reply, Upload, room)
        sealed = messages.field(reply, "enrolments", list)
        if upload.abstains:
            self._leave_out(reply, "it abstained, with a weight of 0")
            return
        enrolments = [Enrolment.from_bytes(each) for each in sealed if isinstance(each, bytes)]
        expected = [(upload.client, server.id) for server in self.job.servers]
        if [(each.client, each.server) for each in enrolments] != expected:
            raise ProtocolError("its upload lacks an enrolment for each of the job's servers")
        self._helpers.check_admitted(upload.client)
        self._server.enrol(enrolments[0])
        self._funnel.add(upload)
        self.left_out.pop(reply.metadata.src_node_id, None)
        for for_one_server, enrolment in zip(self._enrolments, sealed, strict=True):
            for_one_server.append(enrolment)
