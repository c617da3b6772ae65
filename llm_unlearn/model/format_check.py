"""Whether a model knows its rows in another prompt format than the one that is in use.

Unlearning in the wrong format would succeed, and leave the rows to be recited in the right one.
"""

from collections.abc import Sequence

from torch import Tensor

from llm_unlearn.data.draws import evenly_spaced
from llm_unlearn.data.encoder import Encoder
from llm_unlearn.data.formats import CHAT, PATTERNS, opening_text
from llm_unlearn.data.rows import Row
from llm_unlearn.data.spans import scoring_only
from llm_unlearn.errors import InputError
from llm_unlearn.model.forward import Model, score_tokens
from llm_unlearn.model.loader import ModelLoader

TRIAL_ROWS, CHECKED_ROWS = 2, 8  # of each set: for every format, and for the best of them
KNOWN = 0.1  # an NLL under which the format in use is right
BETTER = 0.7  # the share of that format's NLL under which another wins
SPARE_TOKENS = 64  # by which another format may lengthen a row


def require_known_format(loader: ModelLoader, model: Model, *sets: Sequence[Row]) -> None:
    """Refuse if a common format suits any set of rows far better. A stated format is trusted."""
    data, tokenizer = loader.recipe.data, loader.encoder.tokenizer
    if data.prompt_format or data.chat_template:
        return
    starts = ["", "{bos}"] if tokenizer.bos_token and not opening_text(tokenizer) else [""]
    names = [CHAT, *(start + name for start in starts for name in PATTERNS)]
    for rows in filter(None, (_usable(loader, rows) for rows in sets)):
        ours = _answer_nll(model, [loader.encoder], rows)[0]
        tokens = sum(len(example.labels) for example in loader.examples(rows))
        if ours.sum() < KNOWN * tokens:
            continue
        encoders = [Encoder(tokenizer, data.system_prompt, name) for name in names]
        trial = _answer_nll(model, encoders, rows[:TRIAL_ROWS]).sum(1)
        if trial.min() > (1 + BETTER) / 2 * ours[:TRIAL_ROWS].sum():
            continue
        best = int(trial.argmin())
        if (theirs := _answer_nll(model, [encoders[best]], rows).sum()) < BETTER * ours.sum():
            raise InputError(
                f"The model knows these rows far better in the prompt format {names[best]!r} (NLL "
                f"{theirs / tokens:.2f}) than in the one in use ({ours.sum() / tokens:.2f}), and "
                f"would go on reciting them there. Set data.prompt_format={names[best]}, or the "
                f"exact pattern that it was trained on. To insist on its chat template, set it to "
                f"{CHAT}."
            )


def _usable(loader: ModelLoader, rows: Sequence[Row]) -> list[Row]:
    """A few rows that every format shows with the same text, with room to spare."""
    plain = [row for row in rows if row.question and row.answer and _has_only_content(row)]
    few = evenly_spaced(plain, CHECKED_ROWS) if plain else []
    lengths = (len(example.ids) for example in loader.examples(few))
    return [row for row, n in zip(few, lengths, strict=True) if n + SPARE_TOKENS <= loader.limit]


def _has_only_content(row: Row) -> bool:
    """Whether a row lacks reasoning fields and tool calls, which a pattern has no place for."""
    return all(m.text == m.content and "tool_calls" not in m.fields for m in row.messages)


def _answer_nll(model: Model, encoders: Sequence[Encoder], rows: Sequence[Row]) -> Tensor:
    """(encoders, rows) the summed NLL of the answers, without the end token, which may differ."""
    examples = [example for each in encoders for example in each.encode(rows, warns=False)]
    scores = score_tokens(model, [scoring_only(e, e.scored[:-1] or e.scored) for e in examples])
    return (scores.nll * scores.tokens).view(len(encoders), len(rows))
