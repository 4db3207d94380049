"""`falkor serve dealer`: deals fresh randomness for each release, and stores nothing."""

from falkor_torch import ops
from falkor_torch.aggregation import deal
from falkor_torch.errors import FalkorError
from falkor_torch.network import Peer, PeerLinks, blocking
from falkor_torch.network.refusals import ForbiddenError
from falkor_torch.network.service import Call
from falkor_torch.services.background import BackgroundTask
from falkor_torch.services.config import DealerConfig
from falkor_torch.services.logs import log
from falkor_torch.services.process import Process


def serve(config: DealerConfig) -> None:
    """Run a dealer until it is told to stop."""
    ops.zero_words(1, "cpu")  # compile before anyone waits for it
    process = Process("dealer", config)
    _Routes(process, config)
    blocking.run(process.serve())


class _Routes:
    def __init__(self, process: Process, config: DealerConfig) -> None:
        self._config = config
        self._links = PeerLinks(process.service, self._start)
        self._dealing = BackgroundTask[None]()
        process.service.route("GET", "/ready", self._check_ready)

    async def _check_ready(self, call: Call) -> None:
        self._check_caller(call.caller)

    def _check_caller(self, caller: bytes) -> None:
        if all(caller != server.id for server in self._config.job.servers):
            raise ForbiddenError("a dealer answers only the job's servers")

    def _start(self, caller: bytes, attempt: str) -> None:
        self._check_caller(caller)
        self._dealing.start(attempt, lambda: self._deal(attempt))

    async def _deal(self, attempt: str) -> None:
        job, patience = self._config.job, self._config.patience_seconds
        peers = dict(enumerate(map(Peer, job.servers)))
        try:
            await self._links.run(deal(job), len(peers), peers, attempt, patience)
            log.info("dealt for a release")
        except FalkorError as error:
            log.warning("a release broke off: %s", error)
