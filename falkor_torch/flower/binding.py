"""Binds the masks to all that clients are told, so that only those told alike are summed.

Otherwise a ServerApp could tell all but one to train for no steps, and read that one's update off
the mean.
"""

import hashlib
import json
from collections.abc import Collection, Sequence

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict

from falkor_torch.flower import messages


def round_context(instruction: Message, run_digest: bytes, own_config: Collection[str]) -> bytes:
    """Hash an instruction in its own order, less what each client is given for itself."""
    digest = hashlib.sha256(b"falkor/v2/flower-round")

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
