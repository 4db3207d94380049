"""What a client takes from its own app's reply."""

from flwr.app import Message, RecordDict
from torch import Tensor

from falkor_torch.encoding import Layout
from falkor_torch.errors import EncodingError, ProtocolError, checked_integer
from falkor_torch.flower import arrays, metrics


def update_of(reply: Message, layout: Layout) -> dict[str, Tensor]:
    """Return the reply's arrays, unless the job is for metrics alone."""
    if layout.entries == (metrics.ENTRY,):
        return {}
    records = list(_content(reply).array_records.values())
    if len(records) != 1:
        raise EncodingError(f"a reply from training needs one ArrayRecord, not {len(records)}")
    return arrays.views(records[0])


def metrics_of(reply: Message, weight_key: str) -> tuple[metrics.Metrics, int]:
    """Return the reply's metrics, and apart from them its weight."""
    records = list(_content(reply).metric_records.values())
    records = [record for record in records if weight_key in record]  # a mod may add its own
    if len(records) != 1:
        raise EncodingError(
            f"a reply needs one MetricRecord with {weight_key!r}, not {len(records)}"
        )
    figures = dict(records[0])
    weight = figures.pop(weight_key)
    if not isinstance(weight, int | float) or weight % 1 != 0:
        raise EncodingError(f"the reply's metric {weight_key!r} must be a whole number: {weight}")
    return figures, checked_integer(weight_key, int(weight), 0, 2**62, EncodingError)


def _content(reply: Message) -> RecordDict:
    if reply.has_error():
        raise ProtocolError(f"the app replied with an error: {reply.error.reason}")
    return reply.content
