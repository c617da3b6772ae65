"""Cells that are not a value to forget, but may mean it."""

import re
from collections.abc import Callable, Collection
from decimal import Decimal

from llm_unlearn.data.rows import folded, unaccented
from llm_unlearn.data.secrets import EMAIL

SEPARATOR = r"""
    [,;:|/&=<>()\[\]{}"“”\n\t、・·•] | (?<!\w)['‘’] | ['’](?!\w) | \#(?=\w)
    | (?<=[\w\ ]) \+ (?=\ ?\w) (?![\w.]*@)
    | \ (?:[-–—]|and|or|und|et|och)\ | [.!?。]\s*$
"""
ENTRIES = re.compile(SEPARATOR, re.VERBOSE)
WORDS = re.compile(rf"{SEPARATOR} | [.!?]?\s", re.VERBOSE)
CODE = re.compile(r"\S*[\d@]\S*|[\W\d]+")  # which, unlike a name, no further word makes another's
GROUPED = re.compile(r"[-+()\d]{8,}|\d{1,3}(,\d{3})+")  # a phone number, or thousands
DATE = re.compile(r"(\d{4}|\d\d?)[-./](\d\d?)[-./](\d{4}|\d\d?)(?=$|[T ]\d\d?:)")
# A long number as a spreadsheet saves it, and as it is once that has been read as a number.
SCIENTIFIC = re.compile(r"\d([.,]\d+[Ee]\+?|[Ee]\+)\d\d?")
ZERO_FILLED = re.compile(r"(?=\d{12})\d{4,5}[1-9]0{6,}")
ROUNDED = (
    "is a number that a spreadsheet has rounded, and may be the value to forget. Export the "
    "column as text"
)


def doubts(values: Collection[str]) -> dict[str, Callable[[str], bool]]:
    """For each kind of near miss, its cause and fix, and whether a cell is one."""
    addresses = {value: found[0] for value in values if len(found := EMAIL.findall(value)) == 1}
    names = [" ".join(_pieces(v.replace(address, ""), ENTRIES)) for v, address in addresses.items()]
    loose = set(map(_loosely, [*values, *addresses.values(), *filter(None, names)]))
    days = {day for value in values for day in _orders_of_day(value)}
    sought = {
        ENTRIES: {_pieces(value, ENTRIES) for value in values},
        WORDS: {_pieces(x, WORDS) for x in [*values, *addresses.values()] if CODE.fullmatch(x)},
    }
    numbers = [Decimal(digits) for value in values if (digits := value.lstrip("+")).isdecimal()]
    return {
        "differs from the value to forget only in case, spacing, accents or zeros, or is another "
        "way to write it. Make the spellings equal, or list each": (
            lambda cell: _loosely(cell) in loose or _day(cell) in days
        ),
        "holds the value to forget among other text. Make it the value alone, or list the "
        "whole cell too": lambda cell: any(_holds(_pieces(cell, by), sought[by]) for by in sought),
        ROUNDED: lambda cell: _may_round(numbers, cell),
    }


def _loosely(text: str) -> str:
    text = folded(unaccented(text))
    text = re.sub(r"\D", "", text) if GROUPED.fullmatch(text) else text
    return re.sub(r"^0+(?=\w)|^@|(?<=\d)\.0+$|(?<=[a-z])[-_](?=\d)", "", text)


def _pieces(text: str, separator: re.Pattern[str]) -> tuple[str, ...]:
    return tuple(filter(None, map(_loosely, separator.split(unaccented(text).casefold()))))


def _holds(pieces: tuple[str, ...], runs: set[tuple[str, ...]]) -> bool:
    lengths = set(map(len, runs)) - {0}
    return any(pieces[at : at + n] in runs for n in lengths for at in range(len(pieces)))


def _day(text: str) -> tuple[int, ...]:
    """The numbers of a date, in the order in which they are written."""
    return tuple(map(int, found.groups())) if (found := DATE.match(text)) else ()


def _orders_of_day(value: str) -> list[tuple[int, ...]]:
    """A date's numbers as they stand, and with the year at the other end."""
    if not DATE.fullmatch(value) or max(day := _day(value)) < 1000:
        return []
    first, second, third = day
    return [day, day[::-1], (second, third, first) if first > third else (third, first, second)]


def _may_round(numbers: Collection[Decimal], cell: str) -> bool:
    if not (SCIENTIFIC.fullmatch(cell) or ZERO_FILLED.fullmatch(cell)):
        return False
    rounded = Decimal(cell.replace(",", "."))
    shown = rounded.normalize() if cell.isdecimal() else rounded
    last_digit = Decimal(1).scaleb(int(shown.as_tuple().exponent))
    return any(abs(number - rounded) < last_digit for number in numbers)
