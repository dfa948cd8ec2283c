"""The `[cluster]` table of a recipe."""

import re
from typing import Annotated

from dask.utils import parse_bytes
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

WALLTIME = r"([0-9]{1,4}-)?[0-9]{1,9}(:[0-9]{1,9}){0,2}"
_Word = Annotated[str, Field(pattern=r"^\w[\w.,:@-]*$")]  # goes into a job script as it is


def _memory(text: str) -> str:
    if parse_bytes(text) < 10**8:
        raise ValueError('Give the memory of a job with its unit, such as "8GB".')
    return text


def _walltime(text: str) -> str:
    if not re.fullmatch(WALLTIME, text):
        raise ValueError('Give hours, minutes and seconds, as "02:00:00", or days too, as "1-12:00:00".')
    return text


class BatchJobs(BaseModel):
    """The `[cluster]` table. What it leaves out comes from dask-jobqueue's own configuration."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    jobs: Annotated[int, Field(ge=1, le=10_000)] = 1
    cores: Annotated[int, Field(ge=1, le=4096)] = 1
    processes: Annotated[int, Field(ge=1, le=4096)] = 1
    memory: Annotated[str, Field(pattern=r"^[0-9.]+ ?[A-Za-z]+$"), AfterValidator(_memory)] | None = None
    walltime: Annotated[str, AfterValidator(_walltime)] | None = None
    queue: _Word | None = None
    account: _Word | None = None
    interface: _Word | None = None
    host: _Word | None = None
    directives: list[Annotated[str, Field(pattern=r"^-[^\r\n]*$")]] | None = None
    prologue: list[str] | None = None
