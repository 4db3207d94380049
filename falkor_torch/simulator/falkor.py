"""Falkor's own roles as party programs."""

import operator

import torch
from torch import Tensor
from typing_extensions import override

from falkor_torch.aggregation import (
    Client,
    Cohort,
    Enrolment,
    Funnel,
    Job,
    Server,
    Share,
    Upload,
)
from falkor_torch.aggregation.shared_steps import open_sum
from falkor_torch.encoding import Layout
from falkor_torch.errors import IntegrityError, ProtocolError, checked_integer
from falkor_torch.parties import Expect, PartyId, Program, Send
from falkor_torch.schemes import INPUT, Member, Protocol, RoundProgram, Setting, Total
from falkor_torch.schemes.bodies import pack_table, table_bytes, unpack_table
from falkor_torch.schemes.relay import Mailroom, check_addressed
from falkor_torch.wire import WORD_BYTES, Buffer

_KEY = "values"
_MOST_BYTES = 2048  # of an enrolment, a server's keys, or a message's head
_COHORT_ROW_BYTES = 32
_TERMS = operator.attrgetter("servers", "min_clients", "max_clients", "words")


class Falkor(Protocol):
    """The central party is the funnel, and the `servers` unmask.

    The funnel is not trusted in either form. An input is private while one server is honest,
    whatever the corrupt rate.
    """

    def __init__(self, setting: Setting, servers: int = 3) -> None:
        super().__init__(setting)
        self.servers = 1 + checked_integer("servers", servers, 2, 64)
        self._unmaskers = range(setting.server + 1, setting.server + self.servers)
        self._layout = Layout.of({_KEY: torch.empty(setting.length, dtype=torch.int64)})
        self._vector_bytes = setting.length * WORD_BYTES + _MOST_BYTES

    @property
    @override
    def input_bound(self) -> int:
        return (2**62 - 1) // self.setting.clients

    @override
    def set_up_client(self, me: Member) -> Program[Client]:
        client = Client((yield from self._hear_job(me)), me.identity)
        enrolments = (enrolment.to_bytes() for enrolment in client.enrolments())
        yield me.tell("enrol", pack_table(dict(zip(self._unmaskers, enrolments, strict=True))))
        return client

    @override
    def set_up_server(self, me: Member) -> Program[object]:
        if me.id in self._unmaskers:
            return (yield from self._set_up_unmasker(me))
        job = self._new_job(me)
        yield Send("job", dict.fromkeys([*self._unmaskers, *self.setting.everyone], job.to_bytes()))
        mailroom = Mailroom(self._unmaskers)

        def take(client: PartyId, body: Buffer) -> None:
            enrolments = unpack_table(body, self._unmaskers.stop)
            check_addressed(enrolments, self._unmaskers)
            mailroom.post(client, enrolments)

        limit = table_bytes(self.servers, _MOST_BYTES)
        yield Expect("enrol", self.setting.everyone, limit, self.setting.survivors, take)
        yield Send("enrol", {each: pack_table(mailroom.take(each)) for each in self._unmaskers})
        return job

    @override
    def client(self, me: Member, values: Tensor) -> RoundProgram:
        client: Client = me.state
        upload = client.mask(client.job.round(me.round, me.session), {_KEY: values})
        yield me.tell(INPUT, upload.to_bytes())
        return None

    @override
    def server(self, me: Member) -> RoundProgram:
        return self._unmask(me) if me.id in self._unmaskers else self._funnel(me)

    def _new_job(self, me: Member) -> Job:
        servers = [me.directory[each] for each in self._unmaskers]
        fewest, most = self.setting.survivors, self.setting.clients
        return Job(self._layout, servers, min_clients=fewest, max_clients=most)

    def _hear_job(self, me: Member) -> Program[Job]:
        job = Job.from_bytes((yield from me.hear("job", self.servers * _MOST_BYTES)))
        if _TERMS(job) != _TERMS(self._new_job(me)):
            raise ProtocolError("the funnel's job is not the one that was agreed")
        return job

    def _set_up_unmasker(self, me: Member) -> Program[Server]:
        server = Server((yield from self._hear_job(me)), me.identity)
        body = yield from me.hear("enrol", table_bytes(self.setting.clients, _MOST_BYTES))
        rows = unpack_table(body, self.setting.clients)
        enrolments = {client: Enrolment.from_bytes(row) for client, row in rows.items()}
        if any(each.client != me.directory[client].id for client, each in enrolments.items()):
            raise ProtocolError("the funnel passed on the enrolment of a stranger")
        server.enrol(*enrolments.values())
        return server

    def _funnel(self, me: Member) -> RoundProgram:
        job: Job = me.state
        funnel = Funnel(job.round(me.round, me.session))

        def take(client: PartyId, body: Buffer) -> None:
            upload = Upload.from_bytes(body)
            if upload.client != me.directory[client].id:
                raise ProtocolError("its upload bears another client's name")
            funnel.add(upload)

        setting = self.setting
        counted = yield Expect(INPUT, setting.everyone, self._vector_bytes, setting.survivors, take)
        total = funnel.close()
        yield Send("cohort", dict.fromkeys(self._unmaskers, total.cohort.to_bytes()))
        answers = yield Expect("share", self._unmaskers, self._vector_bytes)
        shares = [Share.from_bytes(body) for body in answers.values()]
        try:
            return Total(open_sum(job, total, shares), counted.keys())
        except IntegrityError as error:
            raise ProtocolError(str(error)) from None

    def _unmask(self, me: Member) -> RoundProgram:
        server: Server = me.state
        body = yield from me.hear("cohort", self.setting.clients * _COHORT_ROW_BYTES + _MOST_BYTES)
        yield me.tell("share", server.share(Cohort.from_bytes(body)).to_bytes())
        return None
