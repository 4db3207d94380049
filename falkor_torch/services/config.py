"""The TOML files that set up the services."""

import os
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Self

import torch
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from falkor_torch import ops
from falkor_torch.aggregation import Job
from falkor_torch.crypto import Identity, PublicIdentity
from falkor_torch.errors import ArgumentError
from falkor_torch.network import Address
from falkor_torch.network.service import Limits
from falkor_torch.storage import files


def _file(read: Callable[[Path], object]) -> PlainValidator:
    """Take a path as relative to the config, so that the working folder never matters."""

    def validate(value: object, info: ValidationInfo) -> object:
        if not isinstance(value, str) or not value.strip() or "\0" in value:
            raise ArgumentError("give a path, in quotes")
        assert isinstance(info.context, Path)
        return read(info.context / os.path.expanduser(value))

    return PlainValidator(validate)


_Path = Annotated[Path, _file(Path)]
_Address = Annotated[Address, PlainValidator(Address.parse)]
_Seconds = Annotated[float, Field(gt=0, le=10**6, strict=True)]


class Config(BaseModel):
    """What every service needs."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    job: Annotated[Job, _file(lambda path: files.load(Job, path))]
    identity: Annotated[Identity, _file(lambda path: files.load(Identity, path))]
    listen: _Address
    limits: Limits = Limits()

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a file, or raise an error that names it and each field that is wrong."""
        try:
            fields = tomllib.loads(path.read_text("utf-8-sig"))
            return cls.model_validate(fields, context=path.absolute().parent)
        except OSError as error:
            raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise ArgumentError(f"{path} is not UTF-8 text; save it as UTF-8") from None
        except tomllib.TOMLDecodeError as error:
            raise ArgumentError(
                f'{path} is not valid TOML: {error}. Write each line as name = "value".'
            ) from None
        except ValidationError as error:
            raise ArgumentError(f"{path}: {'; '.join(cls._describe(error))}") from None

    @classmethod
    def _describe(cls, error: ValidationError) -> list[str]:
        faults = []
        for fault in error.errors():
            field = ".".join(map(str, fault["loc"]))
            if fault["type"] in {"extra_forbidden", "unexpected_keyword_argument"}:
                known = vars(Limits()) if len(fault["loc"]) > 1 else cls.model_fields
                faults.append(f"{field!r} is unknown (the fields are {', '.join(known)})")
            elif fault["type"] == "missing":
                faults.append(f"{field!r} is missing")
            else:
                reason = fault["msg"].removeprefix("Value error, ")
                faults.append(f"{field!r}: {reason}" if field else reason)
        return faults

    def _check_role(self, role: str, parties: tuple[PublicIdentity | None, ...]) -> None:
        if self.identity.public not in parties:
            raise ArgumentError(
                f"'identity': {self.identity.id.hex()} is not {role}; see falkor show on the job"
            )

    def _check_servers(self, servers: tuple[Address, ...]) -> None:
        if len(servers) != len(self.job.servers):
            raise ArgumentError(
                f"'servers' must have the addresses of the job's {len(self.job.servers)} servers, "
                f"in its order, but has {len(servers)}"
            )


class ServerConfig(Config):
    """For `falkor serve server`."""

    store: _Path
    roster: _Path
    device: Annotated[torch.device, PlainValidator(ops.checked_device)] = torch.device("cpu")
    servers: tuple[_Address, ...] = ()
    dealer: _Address | None = None
    patience_seconds: _Seconds = 600

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_role("one of the job's servers", self.job.servers)
        if self.job.coordinator is None:
            raise ArgumentError("'job' names no coordinator; make it with falkor job new")
        if self.job.works_on_shares:
            self._check_servers(self.servers)
            if self.job.dealer is None or self.dealer is None:
                raise ArgumentError("a job with a release needs a dealer, and 'dealer' its address")
        elif self.servers or self.dealer:
            raise ArgumentError("'servers' and 'dealer' are for a job with a release; remove them")
        return self


class DealerConfig(Config):
    """For `falkor serve dealer`."""

    patience_seconds: _Seconds = 600

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_role("the job's dealer", (self.job.dealer,))
        if not self.job.works_on_shares:
            raise ArgumentError("'job' has no release, so it needs no dealer")
        return self


class FunnelConfig(Config):
    """For `falkor serve funnel`. The root has `servers`, and every other funnel a `parent`."""

    store: _Path
    servers: tuple[_Address, ...] = ()
    parent: _Address | None = None
    parent_key: (
        Annotated[PublicIdentity, _file(lambda path: files.load(PublicIdentity, path))] | None
    ) = None
    address: _Address | None = None
    patience_seconds: _Seconds = 120  # so that a link may stall for a minute

    @model_validator(mode="after")
    def _check(self) -> Self:
        job = self.job
        if self.parent is None:
            self._check_role(
                "the job's coordinator, which a funnel with no 'parent' is", (job.coordinator,)
            )
            self._check_servers(self.servers)
            if self.parent_key or self.address:
                raise ArgumentError("'parent_key' and 'address' are for a funnel with a 'parent'")
            return self
        self._check_role("one of the job's funnels", job.funnels)
        if self.servers:
            raise ArgumentError("'servers' is for the root, which has no 'parent'; remove one")
        parent = self.parent_key or job.coordinator
        if parent in {None, self.identity.public} or parent not in (job.coordinator, *job.funnels):
            raise ArgumentError(
                "'parent_key' must be the job's coordinator or another of its funnels"
            )
        if (self.address or self.listen).is_wildcard:
            raise ArgumentError("'address' must say at which host:port clients reach this funnel")
        return self
