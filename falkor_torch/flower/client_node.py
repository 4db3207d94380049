"""What a SuperNode answers when it holds private data."""

from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from torch import Tensor

from falkor_torch.aggregation import Client, Job
from falkor_torch.errors import EncodingError, ProtocolError, checked_integer
from falkor_torch.flower import arrays, binding, messages, metrics
from falkor_torch.flower.log import logger
from falkor_torch.flower.messages import Step
from falkor_torch.flower.node_config import ClientConfig

_LARGEST_SUM = 2**62 - 1


def answer(
    message: Message, context: Context, call_app: ClientAppCallable, config: ClientConfig
) -> RecordDict:
    """Run the app, and mask its reply. No part of that reply goes out in any other form."""
    step = messages.field(message, "step", str)
    if step == Step.INTRODUCTION:
        return messages.content(helper=b"")
    if step != Step.UPLOAD:
        raise ProtocolError("this node is a client and not a helper")
    job = Job.from_bytes(messages.field(message, "job", bytes))
    if missing := [helper for helper in config.helpers if helper not in job.servers]:
        raise ProtocolError(
            f"the job's servers lack the helper {missing[0].id.hex()}, which this client pins; "
            "connect it, and count it in FalkorStrategy(helpers=)"
        )
    # A metric that is 0 for all other clients would make the mean this one's update.
    if (weight_key := messages.field(message, "weight_key", str)) != config.weight_key:
        raise ProtocolError(
            f"the strategy's weighted_by_key is {weight_key!r}, but this client's "
            f"falkor-weight-key is {config.weight_key!r}; make them the same"
        )
    own_config = messages.field(message, "own_config", list)
    if unasked := [name for name in own_config if name not in config.own_config]:
        raise ProtocolError(
            f"the config's {unasked[0]!r} differs between clients, which could single one out; "
            "send all the same, or list it in each client's falkor-own-config"
        )
    told = binding.round_context(message, binding.run_digest(context.run_config), own_config)
    round_ = job.round(messages.field(message, "round", int), told)
    client = Client(job, config.identity)
    message.content = RecordDict({k: v for k, v in message.content.items() if k != messages.RECORD})
    try:
        upload = client.mask(round_, *_update(call_app(message, context), job, weight_key))
    except Exception as error:  # whose text Flower would send, and which may quote private values
        logger.exception("Falkor: no update was sent: %s", error)
        raise ProtocolError(
            f"its update failed with {type(error).__name__}; the cause is in that node's own log"
        ) from None
    enrolments = [enrolment.to_bytes() for enrolment in client.enrolments()]
    return messages.content_with(upload, enrolments=enrolments)


def _update(reply: Message, job: Job, weight_key: str) -> tuple[dict[str, Tensor], int]:
    if reply.has_error():
        raise ProtocolError(f"the app replied with an error: {reply.error.reason}")
    content, needs_arrays = reply.content, len(job.layout.entries) > 1
    if len(content.metric_records) != 1 or (needs_arrays and len(content.array_records) != 1):
        raise EncodingError("a reply needs one MetricRecord and, from training, one ArrayRecord")
    (figures,) = map(dict, content.metric_records.values())
    weight = figures.pop(weight_key, None)
    if not isinstance(weight, int | float) or weight % 1 != 0:
        raise EncodingError(f"the reply's metric {weight_key!r} must be a whole number: {weight}")
    weight = checked_integer(weight_key, int(weight), 0, _LARGEST_SUM, EncodingError)

    record = next(iter(content.array_records.values())) if needs_arrays else ArrayRecord()
    update = {name: arrays.view(name, array) for name, array in record.items()}
    for name, _, dtype in job.layout.entries:  # numpy code widens its floats at the least excuse
        if name in update and dtype.is_floating_point and not update[name].is_complex():
            update[name] = update[name].to(dtype)
    largest_word = _LARGEST_SUM // job.max_clients // max(weight, 1)
    update[metrics.KEY], left_out = metrics.pack(figures, largest_word)
    if left_out:
        logger.warning(
            "Falkor: the metrics %s are left out, as there is room for %d values and %d bytes of "
            "names",
            *(left_out, metrics.MAX_VALUES, metrics.MAX_NAME_BYTES),
        )
    return update, weight
