"""What every service has: health, metrics, and a clean stop."""

import asyncio
import signal
from collections.abc import Callable, Coroutine

import prometheus_client as prometheus
from aiohttp import web

from falkor_torch.network.service import Service
from falkor_torch.services.config import Config
from falkor_torch.services.logs import log


class Process:
    """A service's HTTP side. Its health and metrics need no signature, and show only counts."""

    def __init__(self, role: str, config: Config) -> None:
        self.service = Service(config.identity, config.job.digest, config.limits)
        self._role = role
        self._config = config
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        requests = prometheus.Counter(
            "falkor_requests", "Requests answered", ["route", "status"], registry=self._registry
        )
        self.service.observe = lambda route, status: requests.labels(route, status).inc()
        self.gauge("body_bytes", "Memory held by bodies", lambda: self.service.budget.in_use)
        self.service.app.router.add_get("/health", self._health)
        self.service.app.router.add_get("/metrics", self._metrics)

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        """Publish a number."""
        prometheus.Gauge(f"falkor_{name}", meaning, registry=self._registry).set_function(read)

    async def serve(self, *work: Callable[[], Coroutine[object, None, None]]) -> None:
        """Answer requests, and do `work` beside that, until SIGTERM or SIGINT."""
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        config = self._config
        async with self.service.listening(config.listen.bind()), asyncio.TaskGroup() as group:
            tasks = [group.create_task(each()) for each in work]
            identity = config.identity.id.hex()
            log.info("%s %s of %s listens on %s", self._role, identity, config.job, config.listen)
            await stop.wait()
            for task in tasks:
                task.cancel()
        log.info("%s stopped", self._role)

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _metrics(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": prometheus.CONTENT_TYPE_LATEST}
        return web.Response(body=prometheus.generate_latest(self._registry), headers=headers)
