"""What a recipe says about the name of a run, such as `bias_scan/DCR_19V_S0C`."""

import re
import unicodedata

from kelpiex._util.errors import KelpieError

_PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
_NUMBER = re.compile(r"[+-]?[0-9]{1,15}(?:[.,pP][0-9]{1,15})?")
_WHOLE = re.compile(r"[+-]?[0-9]+")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
# A short number as a word of its own may be the other half of a decimal; a date or a year is not.
_NUMBER_BEFORE = re.compile(r"(?<![^/_ ])[+-]?[0-9]{1,3}[_ ]$")
_DIGITS_BEFORE = re.compile(r"[0-9]+[_ ]$")
_DECIMALS_AFTER = re.compile(r"[_ ](?:[0-9]{1,3}(?![^/_ ])|[0-9](?![0-9]))")


def placeholders(template: str) -> list[str]:
    return _PLACEHOLDER.findall(template)


def scan_in(name: str, template: str) -> tuple[dict[str, float | str], list[str]]:
    """The scan variables in a name, or else a note on why there are none."""
    try:
        values = values_in(name, template) if template else {}
    except KelpieError as error:
        return {}, [str(error)]
    if values is None:
        return {}, [
            f"scan_from_name = {template!r} gives no values, since it fits no whole words of the name."
        ]
    return values, []


def values_in(name: str, template: str) -> dict[str, float | str] | None:
    """Fits a template such as `DCR_{bias_v}V` to whole words of the name.

    The last fit that gives numbers counts, else the last: `{temp}C` also fits the program `S0C`.

    Raises:
        KelpieError: A number can be read in two ways.
    """
    literals = _PLACEHOLDER.split(unicodedata.normalize("NFC", template))[::2]
    words = "([^/_ ]+)".join(map(re.escape, literals))
    fits = list(re.finditer(rf"(?<![^/_ ]){words}(?![^/_ ])", unicodedata.normalize("NFC", name), re.I))
    if not fits:
        return None
    best = max(reversed(fits), key=lambda fit: all(map(_NUMBER.fullmatch, fit.groups())))
    if unclear := _unclear_number(best):
        raise KelpieError(
            f"scan_from_name = {template!r} gives no values, since {unclear!r} in the name may be one "
            "number or two. Write decimals as 19.5 or 19p5, or give the value with scan in a rule."
        )
    return dict(zip(placeholders(template), map(_number_or_text, best.groups()), strict=True))


def _unclear_number(fit: re.Match[str]) -> str | None:
    """`19_5V` may be 19.5 V or the 19th run at 5 V. Text of the template beside a number settles it."""
    for group, word in enumerate(fit.groups(), 1):
        if _THOUSANDS.fullmatch(word):
            return word
        if not _WHOLE.fullmatch(word):
            continue
        if fit.start(group) == fit.start() and word.isdigit():
            pattern = _DIGITS_BEFORE if len(word) == 1 else _NUMBER_BEFORE
            if before := pattern.search(fit.string[: fit.start()]):
                return before[0] + word
        if fit.end(group) == fit.end() and (after := _DECIMALS_AFTER.match(fit.string, fit.end())):
            return word + after[0]
    return None


def _number_or_text(word: str) -> float | str:
    return float(re.sub("[,pP]", ".", word)) if _NUMBER.fullmatch(word) else word
