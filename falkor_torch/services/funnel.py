"""`falkor serve funnel`: puts a funnel together, as the root or as a branch."""

import asyncio

from falkor_torch import ops
from falkor_torch.network.remote import Caller
from falkor_torch.services.branch import Branch
from falkor_torch.services.child_routes import ChildRoutes
from falkor_torch.services.client_routes import ClientRoutes
from falkor_torch.services.config import FunnelConfig
from falkor_torch.services.kept_enrolments import KeptEnrolments
from falkor_torch.services.ledger import Ledger
from falkor_torch.services.places import LeafPlaces
from falkor_torch.services.process import Process
from falkor_torch.services.root import Root
from falkor_torch.services.root_routes import RootRoutes
from falkor_torch.services.scribe import Scribe
from falkor_torch.services.servers import Servers
from falkor_torch.services.station import Station


def serve(config: FunnelConfig) -> None:
    """Run a funnel until it is told to stop."""
    asyncio.run(_serve(config))


async def _serve(config: FunnelConfig) -> None:
    ops.zero_words(1, "cpu")  # compile before anyone waits for it
    with Scribe(Ledger(config.store, config.job, config.identity.id)) as scribe:
        station = Station(config, scribe)
        process = Process("funnel", config)
        process.gauge("round", "The latest round", lambda: station.plan.number)
        process.gauge("round_clients", "Its uploads here and below", lambda: station.clients)
        process.gauge("funnels", "The living funnels below", lambda: len(station.living_nodes()))
        async with Caller(config.identity, config.job.digest) as caller:
            if config.parent is None:
                kept = KeptEnrolments(config.store)
                root = Root(station, Servers(config.job, config.servers, caller, kept))
                RootRoutes(process.service, root)
                ClientRoutes(process.service, station, scribe.add, kept.has)
                ChildRoutes(process.service, station, root.allot)
                await process.serve(root.conduct)
            else:
                branch = Branch(station, caller)
                places = LeafPlaces(station, branch.allot, process.service.book_return)
                ClientRoutes(process.service, station, places.add, check_room=places.check_room)
                ChildRoutes(process.service, station, branch.allot)
                await process.serve(branch.follow, branch.report, branch.hand_in, places.keep)
