"""Whether a model was trained on what users typed too, and examples that score that text."""

from collections.abc import Sequence

from llm_unlearn.data.draws import evenly_spaced
from llm_unlearn.data.spans import scoring_only
from llm_unlearn.data.tokens import Example, common_length
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model, row_nll

ROWS = 16  # that are tried
LEARNED = 0.5  # prompts were trained on if their NLL is under this share of the base model's
USUAL_NLL = 3.0  # of prompts that a model never saw, for when there is no base model to ask


def template_length(examples: Sequence[Example]) -> int:
    """The number of tokens that all prompts start with, such as a system prompt; at least one."""
    first, last = min(e.prompt for e in examples), max(e.prompt for e in examples)
    return max(1, common_length(first, last))


def prompts_of(examples: Sequence[Example], template: int) -> list[Example]:
    """The examples that have unscored tokens after the template, with only those scored."""
    return [
        scoring_only(example, unscored)
        for example in examples
        if (unscored := set(range(template, len(example.ids))) - set(example.scored))
    ]


def has_learned(model: Model, adapter: Adapter | None, prompts: Sequence[Example]) -> bool:
    """Whether the model knows these prompts far better than its base.

    Args:
        adapter: All that the fine-tuning added to the base; None if that is not known.
    """
    prompts = evenly_spaced(prompts, ROWS)
    unlearned = USUAL_NLL
    if adapter:
        with adapter.scaled(model, 0) as base:
            unlearned = row_nll(base, prompts).mean().item()
    return row_nll(model, prompts).mean().item() < LEARNED * unlearned


def with_prompts_scored(examples: Sequence[Example], template: int) -> list[Example]:
    return [Example(example.ids, min(template, example.start)) for example in examples]
