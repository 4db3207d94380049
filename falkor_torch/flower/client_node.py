"""What a SuperNode answers when it holds private data."""

import copy
from collections.abc import Callable

from flwr.app import Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from falkor_torch.aggregation import Client, Job, Round, Upload
from falkor_torch.errors import ProtocolError
from falkor_torch.flower import binding, messages, metrics, replies
from falkor_torch.flower.log import logger
from falkor_torch.flower.messages import Step
from falkor_torch.flower.node_config import ClientConfig


def answer(
    message: Message, context: Context, call_app: ClientAppCallable, config: ClientConfig
) -> RecordDict:
    """Run the app, and mask its reply. No part of that reply goes out in any other form."""
    step = messages.field(message, "step", str)
    if step == Step.INTRODUCTION:
        return messages.content(helper=b"")
    if step != Step.UPLOAD:
        raise ProtocolError("this node is a client and not a helper")
    job = messages.job(message)
    own_config = messages.field(message, "own_config", list)
    _check_request(job, messages.field(message, "weight_key", str), own_config, config)
    told = binding.round_context(message, binding.run_digest(context), own_config)
    round_ = job.round(messages.field(message, "round", int), told)
    client = Client(job, config.identity, trust=config.helpers)

    def run_app() -> Message:
        return call_app(_for_the_app(message), context)

    upload = _plain_upload(client, round_, run_app, config)
    enrolments = [enrolment.to_bytes() for enrolment in client.enrolments()]
    return messages.content_with(upload, enrolments=enrolments)


def _check_request(job: Job, weight_key: str, own_config: list[str], config: ClientConfig) -> None:
    """Refuse what could single this client out. None of this depends on its data."""
    if missing := [helper for helper in config.helpers if helper not in job.servers]:
        raise ProtocolError(
            f"the job's servers lack the helper {missing[0].label}, which this client pins; "
            "connect it, and count it in FalkorStrategy(helpers=)"
        )
    # A metric that is 0 for all other clients would make the mean this one's update.
    if weight_key != config.weight_key:
        raise ProtocolError(
            f"the strategy's weighted_by_key is {weight_key!r}, but this client's "
            f"falkor-weight-key is {config.weight_key!r}; make them the same"
        )
    if unasked := [name for name in own_config if name not in config.own_config]:
        raise ProtocolError(
            f"the config's {unasked[0]!r} differs between clients, which could single one out; "
            "send all the same, or list it in each client's falkor-own-config"
        )
    config.limits.check_job(job)


def _for_the_app(message: Message) -> Message:
    """Return a copy without our record, which the app may change as it likes."""
    instruction = copy.copy(message)
    instruction.content = RecordDict(
        {key: record.copy() for key, record in message.content.items() if key != messages.RECORD}
    )
    return instruction


def _plain_upload(
    client: Client, round_: Round, run_app: Callable[[], Message], config: ClientConfig
) -> Upload:
    limits = config.limits
    try:
        reply = run_app()
        figures, weight = replies.metrics_of(reply, config.weight_key)
        if weight == 0:
            return client.mask(round_, {}, 0)
        update = replies.update_of(reply, client.job.layout)
        limits.check_values(update, weight)
        upload = client.mask(round_, update | metrics.placeholder(), weight)
        metrics.add_to(upload, metrics.pack(figures, weight, limits.largest_integer(weight)))
    except Exception as error:  # whose very type may tell of the data
        logger.exception("Falkor: no update was sent: %s", error)
        raise ProtocolError("its update failed; the cause is in that node's own log") from None
    return upload
