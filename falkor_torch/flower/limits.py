"""The limits on a client's numbers, which its own operator sets.

Whoever chose a limit could search for a client's count or values, by seeing when it drops out. So a
client refuses, before it trains, any job that has less room than its limits need, and then holds to
those limits however much room the job has.
"""

from dataclasses import dataclass

import torch

from falkor_torch.aggregation import Job
from falkor_torch.encoding import Encoding, StateDict
from falkor_torch.errors import EncodingError, ProtocolError
from falkor_torch.flower import arrays, metrics

FOREIGN_JOB = "the job is not one that FalkorStrategy makes"
_ROOM = 2**61 - 2**41  # half of a sum's, as a change is up to twice a value, less some for rounding


@dataclass(frozen=True)
class Limits:
    """A node's own terms for a job without noise.

    Attributes:
        encoding: The only one that it takes. A coarser one could round all but one client away.
        max_clients: The most for which it leaves room.
        max_weight: Weights up to this all have the same limit on values.
        updates: What a compact job must say. Its bound is on the change, so for values that do not
            come from the model, the model would set the threshold.
    """

    encoding: Encoding
    max_clients: int
    max_weight: int
    updates: str

    def check_job(self, job: Job) -> None:
        """Refuse a job that might refuse what `check_values` lets through."""
        first, *model = job.layout.entries
        is_narrow = any(dtype != arrays.widened(dtype) for _, _, dtype in model)
        if first != metrics.ENTRY or is_narrow or job.release is not None:
            raise ProtocolError(FOREIGN_JOB)
        if job.encoding != (own := self.encoding if model else Encoding()):
            raise ProtocolError(
                f"the job has {job.encoding}, but this client takes only {own}; its operator can "
                "set falkor-fraction-bits, or falkor-bound with falkor-max-weight"
            )
        if job.encoding.lanes and job.updates != self.updates:
            raise ProtocolError(
                f"the job has updates={job.updates!r}, but this client's falkor-updates is "
                f"{self.updates!r}; make them the same"
            )
        if job.max_clients > self.max_clients:
            raise ProtocolError(
                f"the job is for {job.max_clients:,} clients, but this client's falkor-max-clients "
                f"is {self.max_clients:,}; sample fewer, or have its operator raise that"
            )

    def largest_integer(self, weight: int) -> int:
        """Return the limit on a value in units of its encoding.

        The ServerApp's model can steer a value, so a limit that fell with each example would give
        away their number. This one falls only at each tenfold of `max_weight`.
        """
        ceiling = self.max_weight
        while ceiling < weight:
            ceiling *= 10
        return _ROOM // self.max_clients // ceiling

    def check_values(self, tensors: StateDict, weight: int) -> None:
        """Refuse an update or a model that is beyond the limits.

        Each is checked apart: with a limit on the change, the model would set the threshold.
        """
        for name, tensor in tensors.items():
            is_float = arrays.is_float(tensor.dtype)
            if not tensor.numel() or (is_float and self.encoding.lanes):  # those have their bound
                continue
            limit = self.largest_integer(weight) / 2 ** (self.encoding.fraction_bits * is_float)
            numbers = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            low, high = (
                float(each) for each in (numbers if is_float else numbers.double()).aminmax()
            )
            if limit < (extreme := max(high, -low)) < torch.inf:  # the core names a NaN better
                raise EncodingError(
                    f"{name!r} reaches {extreme:g}, but with a weight of {weight:,} this client "
                    f"sends only values within ±{limit:.6g}; lower its falkor-max-clients, "
                    "falkor-max-weight or falkor-fraction-bits"
                )
