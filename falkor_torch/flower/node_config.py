"""What a SuperNode's own operator has set. Nothing here comes from the ServerApp."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from falkor_torch import wire
from falkor_torch.aggregation import Spending
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.aggregation.job import MAX_CLIENTS
from falkor_torch.aggregation.roster import read_roster
from falkor_torch.crypto import Identity, PublicIdentity
from falkor_torch.encoding import Encoding
from falkor_torch.encoding.compact import MAX_WEIGHT
from falkor_torch.errors import ArgumentError, FalkorError, checked_integer
from falkor_torch.storage import files

Stored = TypeVar("Stored", bound=wire.Message)

_PREFIX = "falkor-"
_CLIENT_KEYS = {
    "falkor-key": "the path of the key file that falkor keygen made for it",
    "falkor-helpers": "the paths of the helpers' .pub files, with commas between them",
}
_CLIENT_OPTIONS = (
    "falkor-own-config",
    "falkor-weight-key",
    "falkor-max-weight",
    "falkor-fraction-bits",
    "falkor-bound",
    "falkor-epsilon",
    "falkor-delta",
)
_HELPER_KEYS = {
    "falkor-key": _CLIENT_KEYS["falkor-key"],
    "falkor-roster": "the path of a file with the id of each client that it serves",
    "falkor-store": "the full path of an SQLite file that outlives every run",
    "falkor-min-clients": "the smallest cohort that it will unmask",
}


class ClientConfig:
    """A node that trains."""

    def __init__(self, config: Mapping[str, object]) -> None:
        _check_keys(config, _CLIENT_KEYS, "client", *_CLIENT_OPTIONS)
        self.identity = _load(Identity, "falkor-key", config["falkor-key"])
        paths = str(config["falkor-helpers"]).strip(", ").split(",")
        self.helpers = [_load(PublicIdentity, "falkor-helpers", path) for path in paths]
        own_config = str(config.get("falkor-own-config", "")).split(",")
        self.own_config = {name.strip() for name in own_config} - {""}
        self.weight_key = str(config.get("falkor-weight-key", "num-examples"))
        self.encoding = _encoding(config)
        self.spending = _spending(config, self.identity)


class HelperConfig:
    """A node that is one of the job's servers."""

    def __init__(self, config: Mapping[str, object]) -> None:
        _check_keys(config, _HELPER_KEYS, "helper")
        self.identity = _load(Identity, "falkor-key", config["falkor-key"])
        self.roster_path = _path(config["falkor-roster"])
        self.roster = ClientSet.of(read_roster(self.roster_path))
        self.store = _path(config["falkor-store"])
        if not self.store.is_absolute():
            raise ArgumentError(
                "falkor-store must be a full path, or a start from another folder would forget "
                "the rounds that were answered"
            )
        if not self.store.parent.is_dir():  # said now, and not after the clients have trained
            raise ArgumentError(f"falkor-store: there is no folder {self.store.parent}; make it")
        self.min_clients = _integer(config, "falkor-min-clients", 2, MAX_CLIENTS)


def read_node_config(config: Mapping[str, object]) -> ClientConfig | HelperConfig:
    """Read a `context.node_config`, and the files that it names."""
    of_helpers_only = _HELPER_KEYS.keys() - _CLIENT_KEYS
    is_helper = "falkor-helpers" not in config and not of_helpers_only.isdisjoint(config)
    return HelperConfig(config) if is_helper else ClientConfig(config)


def _check_keys(
    config: Mapping[str, object], keys: Mapping[str, str], role: str, *optional: str
) -> None:
    known = [*keys, *optional]
    for key in config:
        if key.replace("_", "-").startswith(_PREFIX) and key not in known:
            raise ArgumentError(
                f"the node_config has {key}, but a {role} takes only {', '.join(known)}"
            )
    for key, meaning in keys.items():
        if key not in config:
            raise ArgumentError(f"this {role}'s --node-config needs {key}: {meaning}")


def _encoding(config: Mapping[str, object]) -> Encoding:
    compact = {"falkor-bound", "falkor-max-weight"}
    given = config.keys() & {*compact, "falkor-fraction-bits"}
    if not given:
        return Encoding()
    if given == compact:
        max_weight = _integer(config, "falkor-max-weight", 1, MAX_WEIGHT)
        return Encoding.compact(bound=_number(config, "falkor-bound"), max_weight=max_weight)
    if given & compact:
        raise ArgumentError(
            "Encoding.compact needs falkor-max-weight and falkor-bound together, and no "
            "falkor-fraction-bits; the default encoding takes neither of the two"
        )
    return Encoding(_integer(config, "falkor-fraction-bits", 0, 60))


def _spending(config: Mapping[str, object], identity: Identity) -> Spending | None:
    keys = "falkor-epsilon", "falkor-delta"
    if not any(key in config for key in keys):
        return None
    if not all(key in config for key in keys):
        raise ArgumentError("a limit on privacy needs both falkor-epsilon and falkor-delta")
    epsilon, delta = (_number(config, key) for key in keys)
    return Spending.beside(_path(config["falkor-key"]), identity, epsilon, delta)


def _integer(config: Mapping[str, object], key: str, low: int, high: int) -> int:
    if not isinstance(value := config[key], int):
        raise ArgumentError(f"{key} must be an integer, with no quotes")
    return checked_integer(key, value, low, high)


def _number(config: Mapping[str, object], key: str) -> float:
    if not isinstance(value := config[key], int | float):
        raise ArgumentError(f"{key} must be a number, with no quotes")
    return value


def _path(value: object) -> Path:
    return Path(str(value).strip()).expanduser()


def _load(kind: type[Stored], key: str, value: object) -> Stored:
    try:
        return files.load(kind, _path(value))
    except FalkorError as error:
        raise ArgumentError(f"{key}: {error}") from None
