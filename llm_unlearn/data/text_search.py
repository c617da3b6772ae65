"""Finding a text in a row as whole words, in any case and accents."""

import json
import re
from collections.abc import Iterator

from llm_unlearn.data.rows import UNSPACED, Row, unaccented
from llm_unlearn.data.secrets import ATOM, key_of, runs_of_words

LONG_NUMBER = 6  # the digits from which a number is the same in any groups, as a phone's is
AMOUNT = re.compile(r"[\d,]+\.\d\d?|[\d.]+,\d\d?")
ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\[nrt]")
# What stands before and after a part of a longer word, name, address or number.
IN_WORD = (r"[A-Za-z\d]", r"[A-Za-z\d]")
IN_NAME = (r"[a-z]-", r"-[A-Z]")
IN_ADDRESS = (r"\w[-.+_']", r"[-.]\w")
IN_NUMBER = (r"\d[-.]", r"[-.]\d|,\d\d?\b")


def searched_text(row: Row) -> str:
    """A row's turns, its speakers' names and its template's arguments, also with escapes read."""
    names = [str(json.loads(m.fields).get("name", "")) for m in row.messages if m.fields]
    texts = [*row.turns, *names, row.options]
    read = [ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"'), text) for text in texts]
    return "\0".join(dict.fromkeys(texts + read))


def runs_in(text: str, length: int) -> Iterator[tuple[str, slice]]:
    """Each run of words within one turn that has a key of this length."""
    runs = runs_of_words(text, lambda _: length)
    return ((key, span) for key, span in runs if len(key) == length and "\0" not in text[span])


def spellings_in(text: str, key: str) -> Iterator[str]:
    """Those of the runs with this key that stand on their own."""
    spans = (span for found, span in runs_in(text, len(key)) if found == key)
    return (spelling_of(text[span]) for span in spans if not _is_part(text, span))


def spelling_of(text: str) -> str:
    """A text's key, with a space where words part: "c17" and "C-17" are not "C, 17"."""
    text = unaccented(text)
    if _is_long_number(text):
        return key_of(text)
    joined = re.sub(r"(?<=\w)-(?=\d)", "", text)
    apart = re.sub(f"[{UNSPACED}]", r" \g<0> ", joined)
    return " ".join(key_of(word[0]) for word in re.finditer(f"(?:{ATOM.pattern})+", apart))


def _is_long_number(text: str) -> bool:
    return sum(map(str.isdigit, text)) >= LONG_NUMBER and not AMOUNT.fullmatch(text)


def _is_part(text: str, span: slice) -> bool:
    run = text[span]
    before, after = text[max(0, span.start - 2) : span.start], text[span.stop : span.stop + 4]
    if re.match(f"[{UNSPACED}]", run):
        return False
    kinds = [IN_WORD]
    if "@" in run:
        kinds.append(IN_ADDRESS)
    elif run[-1].isdigit() and not _is_long_number(run):
        kinds.append(IN_NUMBER)
    elif run.istitle() and run[-1].isalpha():
        kinds.append(IN_NAME)
    return any(re.search(rf"{a}\Z", before) or re.match(b, after) for a, b in kinds)
