"""The base of every aggregation protocol that the simulator runs."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

from torch import Tensor

from falkor_torch.errors import ArgumentError
from falkor_torch.parties import PartyId, Program
from falkor_torch.schemes.member import Member
from falkor_torch.schemes.setting import Setting

INPUT = "input"  # the step at which a client sends its input, however hidden


@dataclass(frozen=True, eq=False)
class Total:
    """The result of a round: int64[length], and the clients whose inputs it adds."""

    sum: Tensor = field(repr=False)
    clients: Collection[PartyId]


RoundProgram: TypeAlias = Program[Total | None]  # what one party does in one round


class Protocol(ABC):
    """Public parameters, and the programs of the parties.

    An instance holds no secret and does not change: the simulator gives one to all parties, and
    does not time its constructor. A party runs its set-up once, and then one program for each
    round. Whoever learns the sum returns a `Total`, and the others return `None`. A program
    aborts by raising `ProtocolError`.

    Attributes:
        tolerates_dropouts: If not, one dropout must end in an abort.
        has_active_form: Whether it can honour `setting.active_server`.
        servers: How many there are. They take the ids from `setting.server` up.
    """

    tolerates_dropouts: ClassVar[bool] = True
    has_active_form: ClassVar[bool] = True
    servers: int = 1

    def __init__(self, setting: Setting) -> None:
        if setting.active_server and not self.has_active_form:
            raise ArgumentError(
                f"{type(self).__name__} has no active_server form; pick another protocol if the "
                "server may break the rules"
            )
        self.setting = setting

    @property
    def input_bound(self) -> int:
        """The largest magnitude of an input. By default, what keeps the sum within int64."""
        return (2**63 - 1) // self.setting.clients

    @property
    def error_bound(self) -> int:
        """How far a value of the result may be from the true sum."""
        return 0

    def set_up_client(self, me: Member) -> Program[object]:
        """Prepare for `setting.rounds` rounds, and return what they get as `me.state`."""
        yield from ()
        return None

    def set_up_server(self, me: Member) -> Program[object]:
        """Prepare for `setting.rounds` rounds, and return what they get as `me.state`."""
        yield from ()
        return None

    @abstractmethod
    def client(self, me: Member, values: Tensor) -> RoundProgram:
        """Contribute `values`, int64[length], at the step `INPUT`. Leave them unchanged."""

    @abstractmethod
    def server(self, me: Member) -> RoundProgram:
        """Serve one round."""
