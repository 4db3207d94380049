"""Falkor's roles and messages. They do no networking: the caller carries the messages."""

from falkor_torch.aggregation.chunked import ChunkedUpload
from falkor_torch.aggregation.client import Client
from falkor_torch.aggregation.cohort import Cohort
from falkor_torch.aggregation.enrolment import Enrolment
from falkor_torch.aggregation.funnel import Funnel
from falkor_torch.aggregation.job import Job
from falkor_torch.aggregation.local import LocalFederation
from falkor_torch.aggregation.mean import MeanDecoder
from falkor_torch.aggregation.messages import MaskedSum, Share, Upload
from falkor_torch.aggregation.privacy import Privacy
from falkor_torch.aggregation.result import Result
from falkor_torch.aggregation.round import Round
from falkor_torch.aggregation.server import Server
from falkor_torch.aggregation.shared_steps import deal, reconstruct
from falkor_torch.aggregation.shares import Answer
from falkor_torch.aggregation.spending import Spending
from falkor_torch.aggregation.ticket import Ticket

__all__ = [
    "Answer",
    "ChunkedUpload",
    "Client",
    "Cohort",
    "Enrolment",
    "Funnel",
    "Job",
    "LocalFederation",
    "MaskedSum",
    "MeanDecoder",
    "Privacy",
    "Result",
    "Round",
    "Server",
    "Share",
    "Spending",
    "Ticket",
    "Upload",
    "deal",
    "reconstruct",
]
