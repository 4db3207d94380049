"""Every party of a homomorphic scheme in one process."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from falkor_torch.crypto import Identity
from falkor_torch.encoding import StateDict
from falkor_torch.errors import ArgumentError, ProtocolError, check_type, checked_integer
from falkor_torch.parties import Program, run_together
from falkor_torch.schemes.homomorphic.averaging import Averaging, Mean, Participant


class LocalConsortium:
    """Runs the real protocol, for experiments. It holds every key, so it hides nothing from you."""

    def __init__(self, averaging: Averaging) -> None:
        check_type("averaging", averaging, Averaging)
        self.averaging = averaging
        identities = [Identity.generate() for _ in averaging.setting.everyone]
        directory = [identity.public for identity in identities]
        self._clients: list[Participant] = _run(
            [averaging.join(identity, directory) for identity in identities], averaging.serve(0)
        )

    def aggregate(self, updates: Iterable[tuple[int, StateDict, int]]) -> Mean:
        """Run a round on a (client, state_dict, weight) from each client.

        Each update is encoded as it comes, so all may be views of one model. A round that fails
        before that is done has not begun, and can be run again.
        """
        encoded: dict[int, Tensor] = {}
        for item in updates:
            if not (isinstance(item, tuple | list) and len(item) == 3):
                raise ArgumentError("each update must be a tuple of (client, state_dict, weight)")
            client = checked_integer("a client", item[0], 0, len(self._clients) - 1)
            if client in encoded:
                raise ArgumentError(f"client {client} has two updates in one round")
            encoded[client] = self.averaging.encoding.encode(*item[1:])
        if missing := sorted(set(range(len(self._clients))) - encoded.keys()):
            raise ProtocolError(
                f"client {missing[0]} has no update, and these schemes need every client in every "
                "round; let an idle one send zeros with a weight of 0"
            )
        server = self.averaging.serve_round(self._clients[0].round)
        totals = _run([each.add(encoded.pop(i)) for i, each in enumerate(self._clients)], server)
        return Mean(*self.averaging.encoding.decode(totals[0]))


def _run(clients: list[Program[Any]], server: Program[None]) -> list[Any]:
    return list(run_together(dict(enumerate([*clients, server]))).values())[:-1]
