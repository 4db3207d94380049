"""Weighted means of `state_dict`s, round after round on one set-up, as party programs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from falkor_torch import wire
from falkor_torch.crypto import Identity, PublicIdentity, checked_identities
from falkor_torch.encoding import Layout, StateDict
from falkor_torch.encoding.compact import LANE_BITS
from falkor_torch.encoding.narrow import NarrowEncoding
from falkor_torch.errors import ArgumentError, check_type, checked_integer
from falkor_torch.parties import Program
from falkor_torch.schemes.homomorphic.catalogue import PROTOCOLS
from falkor_torch.schemes.member import Member, session_of
from falkor_torch.schemes.setting import MAX_CLIENTS, Setting

_FEWEST_BITS = 11  # below which the encoding refuses its own steps


@dataclass(frozen=True, eq=False)
class Mean:
    """The weighted mean, on the CPU and in the template's form, and the sum of the weights."""

    mean: dict[str, Tensor] = field(repr=False)
    weight: int


class Averaging:
    """The public terms of a training run. Every party builds one from the same arguments.

    The clients are the parties 0 to `clients - 1`, and the server is the next one.

    Args:
        scheme: `dhsa`, `mkhe_v1`, `mkhe_v2` or `threshold_bfv`.
        template: A `state_dict`. Only its names, shapes and dtypes are read.
        clients: How many there are. Every round needs them all.
        bound: The largest magnitude of any float in an update. A client raises beyond it.
        max_weight: The largest weight of one client.
        rounds: The most that one set-up serves.
        value_bits: The fewest bits that a client's float must get. Fewer than by default can
            make messages smaller.
    """

    def __init__(
        self,
        scheme: str,
        template: StateDict,
        *,
        clients: int,
        bound: float,
        max_weight: int,
        rounds: int = 1000,
        value_bits: int | None = None,
    ) -> None:
        check_type("scheme", scheme, str)
        if scheme not in PROTOCOLS:
            raise ArgumentError(f"scheme must be one of {', '.join(PROTOCOLS)}, not {scheme!r}")
        clients, least = checked_integer("clients", clients, 2, MAX_CLIENTS), None
        if value_bits is not None:
            most = LANE_BITS - (clients - 1).bit_length()
            least = 2 ** (checked_integer("value_bits", value_bits, _FEWEST_BITS, most) - 1) - 1
        setting = partial(Setting, clients, rounds=rounds, corrupt_rate=0, dropout_rate=0)
        input_bound = PROTOCOLS[scheme](setting(1), input_bound=least).input_bound
        layout = Layout.of(template)
        self.encoding = NarrowEncoding(
            layout, clients, input_bound, bound=bound, max_weight=max_weight
        )
        self.setting = setting(self.encoding.length)
        self.protocol = PROTOCOLS[scheme](self.setting, input_bound=least)

        # Clients with other scales would get a wrong mean, so their set-up has to fail.
        terms = wire.Writer()
        terms.text(f"{scheme} {input_bound} {self.encoding.step}")
        Layout(layout.entries).write(terms)
        self._terms = b"".join(terms.buffers)

    def join(
        self,
        identity: Identity,
        directory: Sequence[PublicIdentity],
        *,
        trust: Iterable[PublicIdentity] = (),
    ) -> Program["Participant"]:
        """As a client, set up.

        Args:
            identity: This client's own.
            directory: Every client's public identity, in the order of the parties, from a source
                that the server cannot sway.
            trust: Keys that came from their own operators. Any other client's key in format
                version 1, which has no signature, must be among them.
        """
        check_type("identity", identity, Identity)
        directory = checked_identities("directory", directory)
        trusted = frozenset(checked_identities("trust", trust))
        clients, ids = self.setting.clients, {entry.id for entry in directory}
        if not len(directory) == len(ids) == clients or identity.public not in directory:
            raise ArgumentError(
                f"the directory must have {clients:,} different clients, this one among them"
            )
        session = session_of(self._terms, directory)
        place = directory.index(identity.public)
        me = Member(place, self.setting, identity, directory, session, trust=trusted)
        return Participant(self, me, (yield from self.protocol.set_up_client(me)))

    def serve(self, rounds: int | None = None) -> Program[None]:
        """As the server, set up and then serve all rounds, or only the first `rounds`."""
        most = self.setting.rounds
        rounds = checked_integer("rounds", most if rounds is None else rounds, 0, most)
        yield from self.protocol.set_up_server(self._server)
        for number in range(rounds):
            yield from self.serve_round(number)

    def serve_round(self, number: int) -> Program[None]:
        """As the server, serve one round after `serve(0)`. It keeps nothing between rounds."""
        number = checked_integer("the round's number", number, 0, self.setting.rounds - 1)
        yield from self.protocol.server(self._server.in_round(number, None))

    @property
    def _server(self) -> Member:
        return Member(self.setting.server, self.setting, Identity.generate(), (), self._terms)


class Participant:
    """A client that has set up. Its keys cannot be saved, and an abort ends them.

    Attributes:
        round: The number of the next round.
    """

    def __init__(self, averaging: Averaging, me: Member, keys: object) -> None:
        self._averaging, self._me, self._keys = averaging, me, keys
        self.round = 0

    def average(self, update: StateDict, weight: int = 1) -> Program[Mean]:
        """Return the program of the next round.

        The update is encoded at once. If it is refused, nothing is lost: call again with another.
        """
        encoding = self._averaging.encoding
        adding = self.add(encoding.encode(update, weight))

        def program() -> Program[Mean]:
            return Mean(*encoding.decode((yield from adding)))

        return program()

    def add(self, encoded: Tensor) -> Program[Tensor]:
        """Run the next round on what `encoding.encode` returned, which is used up."""
        me = self._me.in_round(self.round, self._keys)
        total = yield from self._averaging.protocol.add(me, encoded, in_place=True)
        self.round += 1
        return total
