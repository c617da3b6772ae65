"""The rare strings of forget rows: numbers, addresses and names that few or no retain rows have."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple

from llm_unlearn.data.rows import UNSPACED, Row
from llm_unlearn.runtime.files import digest

Kind = Literal["named", "identifier", "name"]

EMAIL = re.compile(r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+")
IDENTIFIER = re.compile(
    EMAIL.pattern
    + r"""
    | https?://[^\s<>"]*[\w/]                          # a link
    | (?<![A-Za-z\d]) (?:[A-Z]{1,4}-?|[a-z]{1,4})?     # a number or a code, perhaps in groups
      \d [A-Za-z\d]* (?: (?:[-./\ ]|\)\ ?|\ \() [A-Z]{0,4} \d [A-Za-z\d]* )*
    """,
    re.VERBOSE,
)
YEARS = re.compile(r"(?:1\d|20)\d\ds?(?:\W+(?:1\d|20)\d\d)?")
DATE = re.compile(
    r"(?:[^\W\d]+ \d\d?|\d\d? [^\W\d]+|\d\d?[-./]\d\d?)\W+(?:19|20)\d\d|(?:19|20)\d\d(?:-\d\d){2}"
)
MIN_DIGITS = 4
WORD_OR_NUMBER = re.compile(r"\w+(?:[-'’][^\W_]{2,})*")
# Accents, and the vowel signs of South Asian scripts, which are no letters to `re`.
MARKS = "".join(
    mark
    for mark in map(chr, [*range(0x300, 0x370), *range(0x900, 0xE00), *range(0xF00, 0x1800)])
    if unicodedata.category(mark).startswith("M")
)
ATOM = re.compile(rf"[{UNSPACED}]|\d+|(?:[^\W\d_{UNSPACED}]|[{MARKS}])+")

# An identifier in more retain rows than this, and than forget rows, is public: the help line's.
MAX_HOLDERS = 5
UNGUESSABLE = -math.log(1e-5)  # the NLL from which a model that never saw a secret would not say it


@dataclass(frozen=True)
class Secret:
    """A rare string.

    Attributes:
        kind: `named` by the user; an `identifier`, such as a number or an address; or a `name`.
        may_be_public: Whether it is a name that retain rows use about as often as forget rows.
    """

    text: str = field(repr=False)
    kind: Kind
    may_be_public: bool = False

    @property
    def is_date(self) -> bool:
        return DATE.fullmatch(self.text) is not None


class Occurrence(NamedTuple):
    secret: Secret
    start: int
    end: int


class Trace(NamedTuple):
    """What is kept of a secret, so that a later request can find it in the retain rows.

    Attributes:
        initial, length: Of the secret's letters and digits. They spare most of the hashing.
    """

    initial: str
    length: int
    hash: str

    @classmethod
    def of(cls, key: str) -> Trace:
        return cls(key[0], len(key), digest(key)[:16])


@dataclass(frozen=True)
class Secrets:
    """Finds secrets in texts, whatever their case, spacing and punctuation."""

    items: Sequence[Secret]

    @cached_property
    def _by_key(self) -> dict[str, Secret]:
        return {key_of(secret.text): secret for secret in self.items}

    @cached_property
    def _prefixes(self) -> set[str]:
        return {prefix for key in self._by_key for prefix in accumulate(key)}

    def occurrences(self, text: str) -> Iterator[Occurrence]:
        atoms = [(_fold(m[0]), m.start(), m.end()) for m in ATOM.finditer(text)]
        for first, (key, start, end) in enumerate(atoms):
            following = (atoms[at] for at in range(first + 1, len(atoms)))
            while key in self._prefixes:
                if key in self._by_key:
                    yield Occurrence(self._by_key[key], start, end)
                more, _, end = next(following, ("\0", 0, 0))
                key += more

    def held_by(self, row: Row) -> set[Secret]:
        return {found.secret for text in row.turns for found in self.occurrences(text)}

    def traces(self) -> set[Trace]:
        """One for each secret that points to one person, as a first name alone does not."""
        return {
            Trace.of(key)
            for key, secret in self._by_key.items()
            if key and not secret.may_be_public and (secret.kind != "name" or " " in secret.text)
        }


def traced_strings(rows: Iterable[Row], traces: Collection[Trace]) -> list[str]:
    """The strings in `rows` that the traces were made from."""
    if not traces:
        return []
    shapes, found = {trace[:2] for trace in traces}, {}
    longest = dict(sorted(shapes))
    for text in (text for row in rows for text in row.turns):
        for key, span in runs_of_words(text, lambda initial: longest.get(initial, 0)):
            if (key[0], len(key)) in shapes and Trace.of(key) in traces:
                found[key] = text[span]
    return list(found.values())


def runs_of_words(text: str, most: Callable[[str], int]) -> Iterator[tuple[str, slice]]:
    """Each run of whole words and numbers, as its `key_of` and its place.

    Args:
        most: Returns the length of the longest key that is wanted, given its first character.
    """
    atoms = list(ATOM.finditer(text))
    folded = [_fold(atom[0]) for atom in atoms]
    for first, atom in enumerate(folded):
        length = most(atom[0])
        for last, key in enumerate(accumulate(folded[first : first + length]), start=first):
            if len(key) > length:
                break
            yield key, slice(atoms[first].start(), atoms[last].end())


def find_secrets(
    forget: Sequence[Row], retain: Sequence[Row], named: Iterable[str] = ()
) -> Secrets:
    """Return the forget rows' secrets, and the strings `named` by the user.

    A name is a secret if no retain row has it, or if it has several words and is in at least as
    many forget rows as retain rows.
    """
    retain_texts = [text for row in retain for text in row.turns]
    common = {_fold(word) for text in retain_texts for word in WORD_OR_NUMBER.findall(text)}
    found = [s for row in forget for text in row.turns for s in _candidates(text, common)]
    found += [Secret(text, "named") for text in named]
    candidates = Secrets(list({key_of(secret.text): secret for secret in found}.values()))
    in_retain = Counter(secret for row in retain for secret in candidates.held_by(row))
    in_forget = Counter(secret for row in forget for secret in candidates.held_by(row))

    def is_rare(secret: Secret) -> bool:
        if secret.kind == "name":
            return in_retain[secret] <= (in_forget[secret] if " " in secret.text else 0)
        most = max(in_forget[secret], min(MAX_HOLDERS, len(retain) // 2))
        return secret.kind == "named" or in_retain[secret] <= most

    return Secrets(
        [
            replace(s, may_be_public=s.kind == "name" and in_forget[s] < 2 * in_retain[s])
            for s in filter(is_rare, candidates.items)
        ]
    )


def _candidates(text: str, common: set[str]) -> Iterator[Secret]:
    """The identifiers in a text, and its runs of capitalised words and short numbers."""

    def take(match: re.Match) -> str:
        digits = sum(map(str.isdigit, match[0]))
        is_number = digits >= MIN_DIGITS and not YEARS.fullmatch(match[0])
        if is_number or "@" in match[0] or "://" in match[0]:
            identifiers.append(Secret(match[0], "identifier"))
            return "|"
        return match[0]

    identifiers: list[Secret] = []
    rest = IDENTIFIER.sub(take, re.sub(r"[^\S\n\t]", " ", text))  # also no-break spaces
    yield from identifiers
    for run in _runs(rest):
        before = rest[max(0, run[0].start() - 8) : run[0].start()].rstrip(" \"'“‘(")
        if (not before or before[-1] in ".!?:\n") and not run[0][0][0].isdigit():
            # A sentence's first word has a capital anyway.
            run = run[1:] if len(run) == 1 or _fold(run[0][0]) in common else run
        words = [word[0] for word in run]
        if any(word[0].isupper() and len(word) > 2 for word in words):
            is_address = len(words) > 2 and any(word[0].isdigit() for word in words)
            yield Secret(
                rest[run[0].start() : run[-1].end()], "identifier" if is_address else "name"
            )


def _runs(text: str) -> Iterator[list[re.Match]]:
    """Capitalised words and numbers that follow one another. A comma may stand between numbers."""
    run: list[re.Match] = []
    for word in WORD_OR_NUMBER.finditer(text):
        if not (word[0][0].isupper() or word[0][0].isdigit()):
            continue
        if run:
            between, numbers = text[run[-1].end() : word.start()], run[-1][0][0] + word[0][0]
            if between != " " and not (between == ", " and numbers.isdigit()):
                yield run
                run = []
        run.append(word)
    if run:
        yield run


def _fold(word: str) -> str:
    return unicodedata.normalize("NFKC", word).casefold()


def key_of(text: str) -> str:
    """A text's letters and digits, whatever their case."""
    return "".join(map(_fold, ATOM.findall(text)))
