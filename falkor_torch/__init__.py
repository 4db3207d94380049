"""Secure aggregation and a secure random generator for PyTorch, on fast AES kernels."""

import importlib
from typing import TYPE_CHECKING

from falkor_torch.errors import (
    ArgumentError,
    BudgetError,
    BuildError,
    EncodingError,
    FalkorError,
    IntegrityError,
    NetworkError,
    ProtocolError,
    StoreError,
)
from falkor_torch.ops import aes_ctr, derive_keys, mask_sum, secure_generator, seeded_generator

if TYPE_CHECKING:
    from falkor_torch.aggregation import (
        Client,
        Cohort,
        Enrolment,
        Funnel,
        Job,
        LocalFederation,
        MaskedSum,
        Privacy,
        Result,
        Round,
        Server,
        Share,
        Ticket,
        Upload,
        reconstruct,
    )
    from falkor_torch.crypto import Identity, PublicIdentity
    from falkor_torch.encoding import Encoding

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "BudgetError",
    "BuildError",
    "Client",
    "Cohort",
    "Encoding",
    "EncodingError",
    "Enrolment",
    "FalkorError",
    "Funnel",
    "Identity",
    "IntegrityError",
    "Job",
    "LocalFederation",
    "MaskedSum",
    "NetworkError",
    "Privacy",
    "ProtocolError",
    "PublicIdentity",
    "Result",
    "Round",
    "Server",
    "Share",
    "StoreError",
    "Ticket",
    "Upload",
    "aes_ctr",
    "derive_keys",
    "mask_sum",
    "reconstruct",
    "secure_generator",
    "seeded_generator",
]

_HOMES = {"Encoding": "encoding", "Identity": "crypto", "PublicIdentity": "crypto"}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # The protocol loads on first use, so that the kernels run without `cryptography`.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = importlib.import_module(f"{__name__}.{_HOMES.get(name, 'aggregation')}")
        return globals().setdefault(name, getattr(home, name))
