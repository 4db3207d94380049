"""What a SuperNode answers when it holds private data."""

import secrets
import time
from collections.abc import Callable

import torch
from flwr.app import Context, Message, Metadata, RecordDict
from flwr.app.message import make_message
from flwr.clientapp.typing import ClientAppCallable

from falkor_torch.aggregation import Client, Job, Round, Spending, Upload
from falkor_torch.encoding.sections import add_to_payload
from falkor_torch.errors import ProtocolError
from falkor_torch.flower import arrays, binding, limits, messages, metrics, replies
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
    _check_request(message, job, config)
    round_ = binding.round_of(message, job, binding.run_digest(context))
    client = Client(job, config.identity, trust=config.helpers, spending=config.spending)

    def run_app() -> Message:
        return call_app(_for_the_app(message), context)

    if config.spending is None:
        upload = _plain_upload(client, round_, message, run_app, config.weight_key)
    else:
        upload = _private_upload(client, round_, run_app, config.spending)
    enrolments = [enrolment.to_bytes() for enrolment in client.enrolments()]
    return messages.content_with(upload, enrolments=enrolments)


def _check_request(message: Message, job: Job, config: ClientConfig) -> None:
    """Refuse what could single this client out. None of this depends on its data."""
    if missing := [helper for helper in config.helpers if helper not in job.servers]:
        raise ProtocolError(
            f"the job's servers lack the helper {missing[0].label}, which this client pins; "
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
    if job.privacy is None:
        if config.spending is not None:
            raise ProtocolError(
                "this client has a falkor-epsilon, so it sends nothing without noise; give "
                "FalkorStrategy privacy="
            )
        limits.check_job(job, config.encoding)
    elif config.spending is None:
        raise ProtocolError(
            "the job has privacy=, and any number of runs could follow it; this client's operator "
            "must set a limit for all together, with falkor-epsilon and falkor-delta"
        )
    elif job.privacy.rounds is None or job.release is not None:
        raise ProtocolError(limits.FOREIGN_JOB)


def _for_the_app(message: Message) -> Message:
    """Return a copy that the app may change, without our record or what is not in the binding."""
    sent = message.metadata
    metadata = Metadata(
        run_id=sent.run_id,
        message_id=secrets.token_hex(32),
        src_node_id=sent.src_node_id,
        dst_node_id=sent.dst_node_id,
        reply_to_message_id=sent.reply_to_message_id,
        group_id=sent.group_id,
        created_at=time.time(),  # with 0, the app's reply would have expired
        ttl=sent.ttl,
        message_type=sent.message_type,
    )
    content = RecordDict(
        {key: record.copy() for key, record in message.content.items() if key != messages.RECORD}
    )
    return make_message(metadata, content)


def _plain_upload(
    client: Client,
    round_: Round,
    instruction: Message,
    run_app: Callable[[], Message],
    weight_key: str,
) -> Upload:
    job = client.job
    try:
        reply = run_app()
        figures, weight = replies.metrics_of(reply, weight_key)
        if weight == 0:
            return client.mask(round_, {}, weight=0)
        limits.check_weight(weight, job.encoding)
        update = replies.update_of(reply, job.layout)
        limits.check_not_diverged(update, instruction)
        words = metrics.pack(figures, weight, job.max_clients)
        update = arrays.cast_for(job.layout, update) | metrics.placeholder()
        upload = limits.mask_or_spoil(client, round_, update, weight)
        add_to_payload(upload.words, torch.from_numpy(words))
    except Exception as error:  # whose very type may tell of the data
        logger.exception("Falkor: no update was sent: %s", error)
        raise ProtocolError("its update failed; the cause is in that node's own log") from None
    return upload


def _private_upload(
    client: Client,
    round_: Round,
    run_app: Callable[[], Message],
    spending: Spending,
) -> Upload:
    """Send zeros if the app fails, as the ServerApp can make a failure hang on one record."""
    if round_.id.kind != "training":
        raise ProtocolError("a job with privacy= has no evaluation")
    round_.checked_starts()
    spending.add(round_)
    try:
        update = replies.update_of(run_app(), client.job.layout)
        return client.mask(round_, arrays.cast_for(client.job.layout, update))
    except Exception as error:
        logger.exception("Falkor: sending zeros to round %d: %s", round_.number, error)
        return client.mask(round_, {}, weight=0)
