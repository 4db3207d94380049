"""Binds the masks to all that clients are told, so that only those told alike are summed.

Otherwise a ServerApp could tell all but one to train for no steps, and read that one's update off
the mean.
"""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Sequence

from flwr.app import (
    ArrayRecord,
    ConfigRecord,
    Context,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)

from falkor_torch import labels
from falkor_torch.aggregation import Job, Round, Ticket
from falkor_torch.aggregation.starts import starts_of
from falkor_torch.encoding import StateDict
from falkor_torch.errors import ProtocolError
from falkor_torch.flower import arrays, messages


def round_of(instruction: Message, job: Job, run_digest: bytes) -> Round:
    """Return the round that an instruction asks for, on the ServerApp and on each client."""
    tickets = [Ticket.from_bytes(each) for each in messages.field(instruction, "tickets", list)]
    if not tickets:
        raise ProtocolError("the round has no tickets, so a helper could answer it twice")
    is_evaluation = instruction.metadata.message_type.startswith(MessageType.EVALUATE)
    context = round_context(
        instruction, run_digest, messages.field(instruction, "own_config", list)
    )
    model = _model_of(instruction, job)
    round_ = job.round(
        messages.field(instruction, "round", int),
        context,
        model=context if model else None,  # which has hashed the model already
        tickets=tickets,
        kind="evaluation" if is_evaluation else "training",
    )
    return dataclasses.replace(round_, starts=starts_of(job, model)) if model else round_


def _model_of(instruction: Message, job: Job) -> StateDict:
    """Return what is taken off the updates. Of several records, the app might load another."""
    records = list(instruction.content.array_records.values())
    if job.updates == "changes" or len(records) != 1:
        return {}
    names = [entry.name for entry in job.layout.entries if entry.name in records[0]]
    return arrays.cast_for(job.layout, arrays.views({name: records[0][name] for name in names}))


def round_context(instruction: Message, run_digest: bytes, own_config: Collection[str]) -> bytes:
    """Hash an instruction in its own order, less what each client is given for itself."""
    digest = hashlib.sha256(labels.FLOWER_ROUND)

    def add(data: bytes, *facts: object) -> None:
        digest.update(json.dumps([*facts, len(data)]).encode())
        digest.update(data)

    sent = instruction.metadata
    add(run_digest, sent.run_id, sent.src_node_id, sent.reply_to_message_id)
    add(b"", sent.message_type, sent.group_id, float(sent.ttl))
    for key, record in instruction.content.items():
        add(b"", key, isinstance(record, ArrayRecord), isinstance(record, MetricRecord))
        if isinstance(record, ArrayRecord):
            for name, array in record.items():
                add(array.data, name, array.dtype, array.shape, array.stype)
        else:
            for name, value in _serialised(record).items():
                if key == messages.RECORD or name not in own_config:
                    add(value, name)
    return digest.digest()


def run_digest(context: Context) -> bytes:
    """Hash what the SuperLink tells each node apart. The series decides its `context.state`."""
    facts = [context.run_id, context.series_id, context.run_config]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()


def differing_names(instructions: Sequence[Message]) -> list[str]:
    """Return the config keys whose values are not the same for every client."""
    contents = {id(each.content): each.content for each in instructions}  # most often, one
    settings = map(_settings, contents.values())
    first = next(settings)
    return sorted({name for other in settings for _, name, _ in first ^ other})


def _settings(content: RecordDict) -> set[tuple[str, str, bytes]]:
    return {
        (key, name, value)
        for key, record in content.items()
        if not isinstance(record, ArrayRecord)
        for name, value in _serialised(record).items()
    }


def _serialised(record: ConfigRecord | MetricRecord) -> dict[str, bytes]:
    return {name: ConfigRecord({name: value}).deflate() for name, value in record.items()}
