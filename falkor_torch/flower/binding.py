"""Binds the masks to all that clients are told, so that only those told alike are summed.

Otherwise a ServerApp could tell all but one to train for no steps, and read that one's update off
the mean.
"""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from flwr.app import ConfigRecord, Message, RecordDict, UserConfig

from falkor_torch.flower import messages


def round_context(instruction: Message, run_digest: bytes, own_config: Collection[str]) -> bytes:
    """Hash an instruction, less the values that each client is given for itself."""
    digest = hashlib.sha256(b"falkor/v1/flower-round" + run_digest)

    def add(data: bytes, *facts: object) -> None:
        digest.update(json.dumps([*facts, len(data)]).encode())
        digest.update(data)

    add(b"", instruction.metadata.message_type, instruction.metadata.group_id)
    for (key, name), value in _settings(instruction.content).items():
        if key == messages.RECORD or name not in own_config:
            add(value, key, name)
    for key, record in sorted(instruction.content.array_records.items()):
        for name, array in record.items():  # whose order matters to to_numpy_ndarrays
            add(array.data, key, name, array.dtype, array.shape, array.stype)
    return digest.digest()


def run_digest(run_config: UserConfig) -> bytes:
    """Hash a `context.run_config`, which the SuperLink gives to each node apart."""
    return hashlib.sha256(json.dumps(run_config, sort_keys=True).encode()).digest()


def differing_names(instructions: Sequence[Message]) -> list[str]:
    """Return the config keys whose values are not the same for every client."""
    contents = {id(each.content): each.content for each in instructions}  # most often, one
    settings = map(_settings, contents.values())
    first = next(settings).items()
    return sorted({name for other in settings for (_, name), _ in first ^ other.items()})


def _settings(content: RecordDict) -> dict[tuple[str, str], bytes]:
    records: dict[str, Mapping[str, Any]] = {**content.config_records, **content.metric_records}
    return {
        (key, name): ConfigRecord({name: record[name]}).deflate()
        for key, record in sorted(records.items())
        for name in sorted(record)
    }
