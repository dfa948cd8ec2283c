"""The `[cluster]` table of a recipe."""

from typing import Annotated

from dask.utils import parse_bytes
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

_Word = Annotated[str, Field(pattern=r"^\w[\w.,:@-]*$")]  # goes into a job script as it is


def _memory(text: str) -> str:
    if parse_bytes(text) < 10**8:
        raise ValueError('Give the memory of a job with its unit, such as "8GB".')
    return text


class BatchJobs(BaseModel):
    """The `[cluster]` table. What it leaves out comes from dask-jobqueue's own configuration."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    jobs: Annotated[int, Field(ge=1, le=10_000)] = 1
    cores: Annotated[int, Field(ge=1, le=4096)] = 1
    processes: Annotated[int, Field(ge=1, le=4096)] = 1
    memory: Annotated[str, Field(pattern=r"^[0-9.]+ ?[A-Za-z]+$"), AfterValidator(_memory)] | None = None
    walltime: Annotated[str, Field(pattern=r"^[0-9][0-9:-]*$")] | None = None
    queue: _Word | None = None
    account: _Word | None = None
    interface: _Word | None = None
    host: _Word | None = None
    directives: list[Annotated[str, Field(pattern=r"^-[^\r\n]*$")]] | None = None
    prologue: list[str] | None = None
