"""Lists the camera's programs and what each one records."""

from kelpiex._camera.frame import Field
from kelpiex._util.errors import KelpieError

TIMESTAMP_PROGRAMS = ("S0T", "S1T", "S2T", "S3T", "ORT", "C2T", "C3T", "C4T")
EITHER_OF_BOTH = {"coincS0S1": "ORS0S1", "coincS0S2": "ORS0S2", "coincS0S3": "ORS0S3"}
COUNT_PROGRAMS = ("S0C", "S1C", "S2C", "S3C", "ORC", *EITHER_OF_BOTH, *EITHER_OF_BOTH.values())
PROGRAMS = TIMESTAMP_PROGRAMS + COUNT_PROGRAMS

# (row, col) of S0 to S3 inside a macropixel: clockwise, not row-major.
SPAD_CELLS = ((0, 0), (0, 1), (1, 1), (1, 0))
SPAD_OF = {f"S{spad}{kind}": spad for spad in range(4) for kind in "CT"}  # the programs of a single SPAD

_SPELLING = {program.casefold(): program for program in PROGRAMS}


def known_program(text: str) -> str | None:
    return _SPELLING.get(text.strip().casefold())


def require_program(name: str, text: object) -> str:
    program = known_program(text) if isinstance(text, str) else None
    if program is None:
        raise KelpieError(f"{name} is {text!r}, which is no program. Use one of {', '.join(PROGRAMS)}.")
    return program


def see_other_spads(first: str | None, second: str | None) -> bool:
    """Tests whether two programs are known to see different SPADs.

    ORT and ORC see four SPADs, and S0T and S0C one. An unknown program may see any.
    """
    return bool(first and second and first[:-1] != second[:-1])


def field_of(program: str) -> Field:
    return "time_series" if program in TIMESTAMP_PROGRAMS else "photon_counts"
