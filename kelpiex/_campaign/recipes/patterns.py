"""What a recipe says about the name of a run, such as `bias_scan/DCR_19V_S0C`."""

import re
import unicodedata
from fnmatch import fnmatchcase

from kelpiex._raw.names import fold_case

_PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
_NUMBER = re.compile(r"[+-]?[0-9]{1,15}(?:[.,pP][0-9]{1,15})?")


def matches(pattern: str, name: str) -> bool:
    """Brackets are literal and case is ignored. Without a slash, the run may lie in any folder."""
    pattern = fold_case(pattern).replace("\\", "/").replace("[", "[[]")
    subject = name if "/" in pattern else name.rpartition("/")[2]
    return fnmatchcase(fold_case(subject), pattern.removeprefix("./"))


def placeholders(template: str) -> list[str]:
    return _PLACEHOLDER.findall(template)


def values_in(name: str, template: str) -> dict[str, float | str] | None:
    """Fits a template such as `DCR_{bias_v}V` to whole words of the name.

    The last fit that gives numbers counts, else the last: `{temp}C` also fits the program `S0C`.
    """
    literals = _PLACEHOLDER.split(unicodedata.normalize("NFC", template))[::2]
    words = "([^/_ ]+)".join(map(re.escape, literals))
    fits = list(re.finditer(rf"(?<![^/_ ]){words}(?![^/_ ])", unicodedata.normalize("NFC", name), re.I))
    if not fits:
        return None
    best = max(reversed(fits), key=lambda fit: all(map(_NUMBER.fullmatch, fit.groups())))
    return dict(zip(placeholders(template), map(_number_or_text, best.groups()), strict=True))


def _number_or_text(word: str) -> float | str:
    return float(re.sub("[,pP]", ".", word)) if _NUMBER.fullmatch(word) else word
