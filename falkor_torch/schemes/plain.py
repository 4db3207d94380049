"""The baseline, with no privacy at all."""

import torch
from torch import Tensor
from typing_extensions import override

from falkor_torch.parties import Expect
from falkor_torch.schemes.bodies import add_words, pack_words
from falkor_torch.schemes.member import Member
from falkor_torch.schemes.protocol import INPUT, Protocol, RoundProgram, Total


class Plain(Protocol):
    """Clients send their inputs in the open, and the server adds them."""

    has_active_form = False

    @override
    def client(self, me: Member, values: Tensor) -> RoundProgram:
        yield me.tell(INPUT, pack_words(values))
        return None

    @override
    def server(self, me: Member) -> RoundProgram:
        total = torch.zeros(self.setting.length, dtype=torch.int64)
        counted = yield Expect(
            INPUT,
            self.setting.everyone,
            max_bytes=total.nbytes,
            at_least=self.setting.survivors,
            fold=lambda _, body: add_words(total, body),
        )
        return Total(total, counted.keys())
