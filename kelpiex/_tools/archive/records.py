"""Compares and merges versions of a folder's metadata.json, so that no acquisition loses its record."""

import json
from collections.abc import Collection
from typing import Any

from pydantic import ValidationError

from kelpiex._camera.metadata import Record
from kelpiex._camera.names import fold_case

Fields = dict[str, Any]
MERGED_BY = "merged_by"
_ACQUISITION = ("filename_prefix", "tag", "start_index", "run_id", "started_utc", "nframes")
_COUNTS = ("n_files_written", "nacq_requested")


def document_in(content: bytes) -> Fields | None:
    """Parses a metadata.json. Returns None for a damaged file, or for that of another program."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        return None
    is_ours = isinstance(document, dict) and document.get("schema_version") in (1, "1")
    runs = document.get("runs") if is_ours else None
    return document if isinstance(runs, list) and all(isinstance(each, dict) for each in runs) else None


def supersedes(new: bytes, old: bytes) -> bool:
    """Returns whether the new version of the file says all that the old one did."""
    now, before = document_in(new), document_in(old)
    if not (now and before) or any(now.get(key) != before[key] for key in before.keys() - {"runs"}):
        return False
    return all(
        record in now["runs"] or any(_continues(each, record) for each in now["runs"])
        for record in before["runs"]
    )


def _continues(new: Fields, old: Fields) -> bool:
    """Returns whether `new` is the record `old`, perhaps at a later stage of its acquisition."""
    if old.get("status") == "running" and old.get("run_id"):
        return all(new.get(key) == old.get(key) for key in _ACQUISITION)
    return all(
        new.get(key) == value
        or (key, value) == ("status", "running")
        or (key in _COUNTS and isinstance(value, int) and isinstance(new.get(key), int) and new[key] > value)
        for key, value in old.items()
    )


def merged(present: bytes, archived: bytes, names: Collection[str], *, overrule: bool) -> bytes | None:
    """Adds the archive's records of these files to `present`. Returns None if it needs or can take none.

    A file belongs to the last record that names it. So where `present` has other records for the
    files, the archive's go last if they may `overrule` those, and are left out otherwise.
    """
    document, its = document_in(present), document_in(archived)
    if not (document and its):
        return None
    bare = [_bare(name).removesuffix(".bin") for name in names]
    needed, found = ([each for each in d["runs"] if _describes(each, bare)] for d in (its, document))
    missing = [old for old in needed if not any(_continues(new, old) for new in found)]
    contradicted = any(not any(_continues(new, old) for old in needed) for new in found)
    if needed and contradicted and overrule:
        runs = [each for each in document["runs"] if each not in needed] + needed
    elif missing and not contradicted:
        runs = missing + document["runs"]
    else:
        return None
    return json.dumps(document | {"runs": runs, MERGED_BY: "kelpiex restore"}, indent=2).encode()


def _bare(text: str) -> str:
    return fold_case(text).replace("_", "").replace(" ", "")


def _describes(fields: Fields, bare_names: list[str]) -> bool:
    stem = _bare(f"{fields.get('filename_prefix') or ''}{fields.get('tag') or ''}")
    endings = (name[len(stem) :] for name in bare_names if name.startswith(stem))
    if not (numbers := [int(ending) for ending in endings if ending.isdecimal()]):
        return False
    try:
        reach = Record.model_validate(
            {key: fields.get(key) for key in ("start_index", "status", *_COUNTS)}
        ).reach
    except ValidationError:
        return True
    return any(number in reach for number in numbers)
