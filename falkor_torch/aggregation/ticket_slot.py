"""Where a server keeps its one ticket: outside its store, so that no backup can bring it back."""

import contextlib
import os
import stat
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from typing_extensions import override

from falkor_torch import wire
from falkor_torch.errors import ProtocolError, StoreError
from falkor_torch.storage import files


@dataclass(frozen=True, repr=False)
class SlotState(wire.Message):
    """A server's latest ticket.

    Attributes:
        ticket: None stands for no ticket, and an empty one for leave to finish a version 1 round.
        spent_on: The request and the sampler of noise that the ticket was spent on, if it was.
        answered: How many rounds the server has answered, by which a store that has forgotten
            some is noticed.
        last_step: The same for an optimiser: the round of its last step, or -1.
    """

    KIND = wire.Kind.TICKET_SLOT
    HASHED_SINCE = 1

    number: int = 0
    ticket: bytes | None = None
    spent_on: bytes = b""
    answered: int = 0
    last_step: int = -1

    @override
    def write(self, writer: wire.Writer) -> None:
        writer.integer(self.number)
        writer.integer(self.ticket is not None)
        if self.ticket is not None:
            writer.blob(self.ticket)
        writer.blob(self.spent_on)
        writer.integer(self.answered)
        writer.integer(self.last_step + 1)

    @classmethod
    @override
    def read(cls, reader: wire.Reader) -> Self:
        number, ticket = reader.integer(), reader.blob() if reader.integer(1) else None
        return cls(number, ticket, reader.blob(), reader.integer(), reader.integer() - 1)


class TicketSlot:
    """A slot in memory, for an identity that lives in this process alone.

    Attributes:
        state: As of the latest `locked` or `write`. None if there has been no write.
    """

    def __init__(self) -> None:
        self.state: SlotState | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep out everyone else who has this slot."""
        with self._lock:
            yield

    def write(self, state: SlotState) -> None:
        """Replace the state, inside `locked`."""
        self.state = state


class RuntimeTicketSlot(TicketSlot):
    """A file in a folder that lies in the machine's memory. It outlives a process, not a reboot."""

    def __init__(self, job_digest: bytes, server: bytes) -> None:
        super().__init__()
        name = f"falkor_torch-{os.geteuid()}"
        self._folder = Path(os.environ.get("FALKOR_RUNTIME_DIR") or "/dev/shm", name).absolute()
        self._path = self._folder / f"{job_digest.hex()}-{server.hex()}"

    @override
    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with self._lock, contextlib.ExitStack() as held:
            with self._reporting_errors():
                self._make_folder()
                (lock := self._path.with_suffix(".lock")).touch(mode=0o600)
                held.enter_context(files.locked(lock))
                self._path.touch(mode=0o600)
                data = self._path.read_bytes()
            try:
                self.state = SlotState.from_bytes(data)
            except ProtocolError:  # new or damaged, which costs at most the open round
                self.state = None
            yield

    @override
    def write(self, state: SlotState) -> None:
        with self._reporting_errors():
            draft = self._path.with_suffix(".draft")  # so that a kill leaves the old state whole
            draft.write_bytes(state.to_bytes())
            draft.replace(self._path)
        self.state = state

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        facts = self._folder.lstat()
        if not stat.S_ISDIR(facts.st_mode) or facts.st_uid != os.geteuid() or facts.st_mode & 0o22:
            raise PermissionError(0, "it is not a folder that only this user can change")

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"cannot keep tickets in {self._folder}: {error.strerror}. Set FALKOR_RUNTIME_DIR "
                "to a folder of this user's that is in no backup, such as one under /run."
            ) from None
