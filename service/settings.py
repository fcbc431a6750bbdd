"""The server's settings. Each is a variable: EVOPRUNE_ and its name in capitals. docs/deployment.md lists them."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from evoprune.pruning.runtime.cgroups import memory_limit_bytes
from evoprune.pruning.spec.errors import SpecError

_GIB, _HOUR = 1 << 30, 3600.0
T = TypeVar("T")


def _split(value: Any) -> Any:
    return [each.strip() for each in value.split(",") if each.strip()] if isinstance(value, str) else value


def _absolute(path: Path) -> Path:
    if not path.is_absolute():
        raise ValueError(f"'{path}' is not an absolute path")
    return path


def _host(text: str) -> str:
    """Anything else would match no URL, and the operator would hear of that only from an owner."""
    found = re.fullmatch(r"(?:[a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::([1-9][0-9]{0,4}))?", text.lower())
    if not found or int(found[1] or 0) > 65535:
        raise ValueError(f"'{text}' is not HOST or HOST:PORT in ASCII, such as ci.example.org or [::1]:8080")
    return text.lower()


_Commas = Annotated[list[T], NoDecode, BeforeValidator(_split)]
_AbsolutePath = Annotated[Path, AfterValidator(_absolute)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="EVOPRUNE_", env_ignore_empty=True, frozen=True, allow_inf_nan=False)

    database_url: str | None = Field(None, repr=False)
    store_url: str | None = None
    log_format: Literal["json", "text"] | None = None
    share_hub_login: bool = False  # with the jobs that bring no token of their own, on a server with keys

    job_variables: _Commas[str] = []  # that jobs get beside the usual ones; * stands for any text
    sandbox: bool = True  # for users' code
    sandbox_read: _Commas[_AbsolutePath] = []
    sandbox_write: _Commas[_AbsolutePath] = []
    sandbox_ports: _Commas[Annotated[int, Field(ge=1, le=65535)]] = []

    webhook_hosts: _Commas[Annotated[str, AfterValidator(_host)]] = []
    expire_days: float | None = Field(None, gt=0, le=100_000)

    turn_seconds: float = Field(30.0, ge=0)  # that a job runs before it may have to give way
    lease_seconds: float = Field(30.0, ge=1)
    progress_seconds: float = Field(2 * _HOUR, gt=0)
    max_attempts: int = Field(10, ge=1)  # in a row, without a newer snapshot
    retry_seconds: float = Field(5.0, gt=0)  # the first pause after a passing error
    orphan_seconds: float = Field(6 * _HOUR, gt=0)

    max_upload_bytes: ByteSize = ByteSize(256 * _GIB)
    max_unpacked_bytes: ByteSize = ByteSize(256 * _GIB)
    max_model_bytes: ByteSize = ByteSize(160 * _GIB)
    max_result_bytes: ByteSize = ByteSize(256 * _GIB)  # for a job's artifacts, and again for its snapshot
    max_report_bytes: ByteSize = ByteSize(64 << 20)  # for report.json and snapshot.json, which are read whole
    max_json_bytes: ByteSize = ByteSize(4 << 20)
    max_json_depth: int = Field(32, ge=2, le=200)
    max_population: int = Field(1024, ge=1)
    max_generations: int = Field(10**6, ge=0)
    max_job_memory_bytes: ByteSize = Field(default_factory=lambda: ByteSize(0.9 * memory_limit_bytes()))
    max_job_seconds: float = Field(7 * 24 * _HOUR, gt=0)
    max_check_seconds: float = Field(600.0, gt=0)

    # For each owner. `evoprune owners set` replaces the last two for one.
    max_queued_jobs: int = Field(1000, ge=1)
    max_devices: int | None = Field(None, ge=1)
    max_stored_bytes: ByteSize | None = None

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            faults = (
                f"{variable(str(each['loc'][0]))}: {each['msg'].removeprefix('Value error, ')}."
                for each in error.errors()
            )
            raise SpecError(f"{' '.join(faults)} Correct it or unset it.") from None

    @property
    def expire_seconds(self) -> float | None:
        return self.expire_days and self.expire_days * 24 * _HOUR

    def pause_seconds(self, failures: int) -> float:
        """After this many passing errors in a row. By default ten attempts span about half an hour."""
        return self.retry_seconds * min(3 ** (failures - 1), 60)

    def limit(self, name: str) -> str:
        """For a refusal."""
        return f"this server's limit is {getattr(self, name):,.0f} ({variable(name)})"


def variable(name: str) -> str:
    return f"EVOPRUNE_{name.upper()}"
