"""Validates the `[cluster]` table of a recipe, and turns it into the options of each batch system."""

import math
import re
import shlex
import sys
from typing import Annotated, Any

import dask
from dask.utils import parse_bytes
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

_WALLTIME = r"([0-9]{1,4}-)?[0-9]{1,9}(:[0-9]{1,9}){0,2}"
_Word = Annotated[str, Field(pattern=r"^\w[\w.,:@-]*$")]  # goes into a job script as it is
MEMORY_PER_CORE = "2GB"
# What the fields of a walltime such as "30" or "2:30" count, in seconds. Longer forms are alike everywhere.
_SHORT_FORMS = {
    "slurm": ((60,), (60, 1)),
    "pbs": ((1,), (60, 1)),
    "sge": ((1,), (60, 1)),
    "lsf": ((60,), (3600, 60)),
}
_MAX_MARGIN_S = 300


def _memory(text: str) -> str:
    if parse_bytes(text) < 10**8:
        raise ValueError('Give the memory of a job with its unit, such as "8GB".')
    return text


def _walltime(text: str) -> str:
    if not re.fullmatch(_WALLTIME, text):
        raise ValueError('Give hours, minutes and seconds, as "02:00:00", or days too, as "1-12:00:00".')
    return text


class BatchJobs(BaseModel):
    """The `[cluster]` table. What it leaves out comes from dask-jobqueue's own configuration."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    jobs: Annotated[int, Field(ge=1, le=10_000)] = 1
    cores: Annotated[int, Field(ge=1, le=4096)] = 1
    processes: Annotated[int, Field(ge=1, le=4096)] | None = None
    memory: Annotated[str, Field(pattern=r"^[0-9.]+ ?[A-Za-z]+$"), AfterValidator(_memory)] | None = None
    walltime: Annotated[str, AfterValidator(_walltime)] | None = None
    queue: _Word | None = None
    account: _Word | None = None
    interface: _Word | None = None
    host: _Word | None = None
    directives: list[Annotated[str, Field(pattern=r"^-[^\r\n]*$")]] | None = None
    prologue: list[str] | None = None


def configured(system: str, key: str) -> Any:
    """Returns a setting of dask-jobqueue's own configuration."""
    return dask.config.get(f"jobqueue.{system}.{key}", None)


def job_options(system: str, batch: BatchJobs, name: str) -> dict[str, Any]:
    """Returns the keywords of dask-jobqueue's cluster class that describe a job."""
    memory = parse_bytes(batch.memory) if batch.memory else batch.cores * parse_bytes(MEMORY_PER_CORE)
    walltime_s = _seconds(system, batch.walltime or str(configured(system, "walltime")))
    directives = configured(system, "job-extra-directives") if batch.directives is None else batch.directives
    # Threads of one process would take turns at short runs, since most of that work is Python's.
    processes = batch.cores if memory >= batch.cores * parse_bytes(MEMORY_PER_CORE) else 1

    options = {
        "job_name": name,
        "cores": batch.cores,
        "processes": batch.processes or processes,
        "memory": memory,
        "walltime": _spelt(system, walltime_s) if walltime_s else batch.walltime,
        "queue": batch.queue,
        "account" if system in ("slurm", "pbs") else "project": batch.account,
        "interface": batch.interface,
        "job_extra_directives": [*_missing_directives(system, batch.cores, memory, directives), *directives],
        "job_script_prologue": batch.prologue,
        "python": configured(system, "python") or shlex.quote(sys.executable),
        "worker_extra_args": [*_lifetime(walltime_s), *configured(system, "worker-extra-args")],
    }
    return {key: value for key, value in options.items() if value is not None}


def _seconds(system: str, walltime: str) -> int:
    """Converts a walltime to seconds. 0 stands for no limit, as in Slurm."""
    if not re.fullmatch(_WALLTIME, walltime):
        return 0
    fields = [int(each) for each in re.split("[-:]", walltime)]
    units = (
        (86400, 3600, 60, 1) if "-" in walltime else (*_SHORT_FORMS[system], (3600, 60, 1))[len(fields) - 1]
    )
    return sum(field * unit for field, unit in zip(fields, units, strict=False))


def _spelt(system: str, seconds: int) -> str:
    if system == "lsf":
        return "{}:{:02}".format(*divmod(math.ceil(seconds / 60), 60))
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def _lifetime(walltime_s: int) -> list[str]:
    """Returns the flags that make workers leave in good time, and not all at once, so that each can hand its
    sums to another.
    """
    margin_s = min(walltime_s / 4, _MAX_MARGIN_S)
    flags = ["--lifetime", f"{walltime_s - margin_s:.0f}s", "--lifetime-stagger", f"{margin_s / 3:.0f}s"]
    return flags if walltime_s else []


def _missing_directives(system: str, cores: int, memory: int, given: list[str]) -> list[str]:
    """Returns what dask-jobqueue leaves out, unless the user has said it in the site's own words."""
    said = " ".join(["", *given, str(configured(system, "resource-spec"))])
    missing = []
    if system == "sge" and cores > 1 and " -pe " not in said:
        missing.append(f"-pe smp {cores}")
    if system == "sge" and not re.search(r"(mem\w*|rss|vf)=", said):
        missing.append(f"-l mem_free={math.ceil(memory / cores / 2**20)}M")  # counted for each core
    if system == "lsf" and " -o" not in said and not configured(system, "log-directory"):
        missing.append("-o lsf-%J.out")  # or each job's output comes by mail
    return missing
