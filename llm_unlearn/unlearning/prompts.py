"""Whether a model was trained on what users typed too, and examples that score that text."""

from collections.abc import Sequence

from llm_unlearn.data.draws import evenly_spaced
from llm_unlearn.data.spans import scoring_only
from llm_unlearn.data.tokens import Example, common_length
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model, row_nll

ROWS = 16  # that are tried
LEARNED = 0.5  # prompts were trained on if their NLL is under this share of the base model's


def template_length(examples: Sequence[Example]) -> int:
    """The number of tokens that all prompts start with, such as a system prompt; at least one."""
    first, last = min(e.prompt for e in examples), max(e.prompt for e in examples)
    return max(1, common_length(first, last))


def has_learned_prompts(
    model: Model, adapter: Adapter, examples: Sequence[Example], template: int
) -> bool:
    """Whether the adapter knows the unscored tokens of these examples far better than its base."""
    prompts = [
        scoring_only(example, unscored)
        for example in evenly_spaced(examples, ROWS)
        if (unscored := set(range(template, len(example.ids))) - set(example.scored))
    ]
    if not prompts:
        return False
    with adapter.scaled(model, 0) as base:
        unlearned = row_nll(base, prompts).mean()
    return bool(row_nll(model, prompts).mean() < LEARNED * unlearned)


def with_prompts_scored(examples: Sequence[Example], template: int) -> list[Example]:
    return [Example(example.ids, min(template, example.start)) for example in examples]
