"""The roles, joined in memory. Every message between them goes through its wire form."""

from unittest import mock

import torch

import falkor_torch as ft
from falkor_torch.aggregation import deal
from falkor_torch.parties import run_together


def sent(message):
    return type(message).from_bytes(message.to_bytes())


def vector(*values, dtype=torch.float32):
    return {"w": torch.tensor(values, dtype=dtype)}


def weightless_uploads():
    """Make clients send a weight of 0 where they should abstain."""
    scaling = ft.Encoding.scaling
    return mock.patch.object(ft.Encoding, "scaling", lambda self, _, *rest: scaling(self, 0, *rest))


class Federation:
    def __init__(self, template, clients=4, servers=2, device="cpu", stores=None, **options):
        self.identities = [ft.Identity.generate() for _ in range(servers)]
        publics = [sent(identity.public) for identity in self.identities]
        if options.keys() & {"privacy", "release"}:
            options = {"updates": "changes", **options}
        self.stores = stores
        self.job = ft.Job(
            template, publics, **{"min_clients": 2, "max_clients": clients, **options}
        )
        self.servers = [
            ft.Server(sent(self.job), identity, device=device, store=store)
            for identity, store in zip(self.identities, stores or [None] * servers, strict=True)
        ]
        self.clients = [ft.Client(sent(self.job)) for _ in range(clients)]
        self.template = template
        for client in self.clients:
            self.enrol(client)

    def enrol(self, client):
        for server, enrolment in zip(self.servers, client.enrolments(), strict=True):
            server.enrol(sent(enrolment))

    def round(self, number, context=b"", model=None):
        """With tickets, if the servers have stores."""
        tickets = [sent(server.ticket(number)) for server in self.servers if self.stores]
        return self.job.round(number, context, model=model, tickets=tickets)

    def restart(self):
        for server in self.servers:
            server.close()
        pairs = zip(self.identities, self.stores, strict=True)
        self.servers = [ft.Server(sent(self.job), sent(i), store=store) for i, store in pairs]

    def uploads(self, number=0, updates=None, weights=None, context=b"", model=None):
        updates = updates or [self.template] * len(self.clients)
        work = zip(self.clients, updates, weights or [1] * len(updates), strict=False)
        round_ = self.round(number, context, model)
        return [sent(client.mask(round_, update, weight)) for client, update, weight in work]

    def total(self, uploads):
        funnel = ft.Funnel(ft.Round(self.job, uploads[0].round))
        for upload in uploads:
            funnel.add(upload)
        return sent(funnel.close())

    def programs(self, total):
        releases = [server.release(sent(total)) for server in self.servers]
        return dict(enumerate([*releases, deal(sent(self.job))]))

    def shares(self, total):
        if self.job.works_on_shares:
            return [sent(share) for share in list(run_together(self.programs(total)).values())[:-1]]
        return [sent(server.share(sent(total.cohort))) for server in self.servers]

    def open(self, total, model=None):
        return ft.reconstruct(self.job, total, self.shares(total), model=model)


def aggregate(updates, /, weights=None, model=None, **options):
    federation = Federation(updates[0], len(updates), **options)
    return federation.open(
        federation.total(federation.uploads(0, updates, weights, model=model)), model
    )
