"""`falkor serve funnel`: puts a funnel together, as the root or as a child.

Read `state.py` first: it makes every decision. `store.py` keeps them, and the rest is transport.
"""

from contextlib import closing

import torch

from falkor_torch import ops
from falkor_torch.network import blocking
from falkor_torch.network.remote import Caller
from falkor_torch.services.config import FunnelConfig
from falkor_torch.services.funnel.child import ChildFunnel
from falkor_torch.services.funnel.child_handlers import ChildHandlers
from falkor_torch.services.funnel.client_handlers import ClientHandlers
from falkor_torch.services.funnel.kept_enrolments import KeptEnrolments
from falkor_torch.services.funnel.places import LeafPlaces
from falkor_torch.services.funnel.root import Root
from falkor_torch.services.funnel.root_handlers import RootHandlers
from falkor_torch.services.funnel.running import RunningFunnel
from falkor_torch.services.funnel.servers import Servers
from falkor_torch.services.funnel.store import FunnelStore
from falkor_torch.services.process import Process


def serve(config: FunnelConfig) -> None:
    """Run a funnel until it is told to stop."""
    torch.set_num_threads(1)  # its kernels run beside the network's work, and are never the limit
    ops.zero_words(1, "cpu")  # compile before anyone waits for it
    with closing(FunnelStore(config.store, config.job, config.identity.id)) as store:
        funnel = RunningFunnel(config, store)
        with closing(funnel.committer):
            blocking.run(_serve(funnel))


async def _serve(funnel: RunningFunnel) -> None:
    config, state = funnel.config, funnel.state
    process = Process("funnel", config)
    process.gauge("round", "The latest round", lambda: state.plan.number)
    process.gauge("round_clients", "Its uploads here and below", lambda: state.clients)
    process.gauge("funnels", "The living funnels below", lambda: len(state.status().funnels))
    process.gauge("staged_bytes", "Uploads and sums on their way in", lambda: funnel.uploads.size)
    async with Caller(config.identity, config.job.digest) as caller:
        if config.parent is None:
            kept = KeptEnrolments(config.store)
            root = Root(funnel, Servers(config.job, config.servers, caller, kept))
            RootHandlers(process.service, root)
            ClientHandlers(process.service, funnel, funnel.count, kept.has)
            ChildHandlers(process.service, funnel, root.allot)
            await process.serve(funnel.keep_merging, root.conduct)
        else:
            child = ChildFunnel(funnel, caller)
            places = LeafPlaces(funnel, child.allot)
            ClientHandlers(process.service, funnel, places.count)
            ChildHandlers(process.service, funnel, child.allot)
            work = child.follow, child.report, child.hand_in, places.keep
            await process.serve(funnel.keep_merging, *work)
