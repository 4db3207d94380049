"""The homomorphic schemes by name."""

from falkor_torch.schemes.homomorphic.dhsa import Dhsa
from falkor_torch.schemes.homomorphic.multi_key import MultiKeyV1, MultiKeyV2
from falkor_torch.schemes.homomorphic.scheme import Scheme
from falkor_torch.schemes.homomorphic.threshold_bfv import ThresholdBfv

PROTOCOLS: dict[str, type[Scheme]] = {
    "dhsa": Dhsa,
    "mkhe_v1": MultiKeyV1,
    "mkhe_v2": MultiKeyV2,
    "threshold_bfv": ThresholdBfv,
}
