"""Our forward pass and generation behind the harness's interface. Importing this needs the harness.

To the harness, each process is the only one. So all of them make every request, and the forward
pass shares the work out, as a sharded model needs.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from llm_unlearn.benchmarks import plain_text
from llm_unlearn.data.tokens import Example
from llm_unlearn.metrics.evaluator import Evaluator


class LanguageModel(TemplateLM):
    """It tokenises and truncates as the harness's own `HFLM` does."""

    def __init__(self, evaluator: Evaluator) -> None:
        super().__init__()
        self.evaluator, self.tokenizer = evaluator, evaluator.encoder.tokenizer
        self.max_length = plain_text.context_length(evaluator)

    @property
    def eot_token_id(self) -> int:
        return plain_text.end_of_text(self.evaluator)

    @property
    def prefix_token_id(self) -> int:
        """What stands before a text that has no context."""
        start = self.tokenizer.bos_token_id
        return self.eot_token_id if start is None else start

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:
            return plain_text.encode(self.tokenizer, string)
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether greedy decoding would give it."""
        examples = []
        for _texts, context, continuation in requests:
            ids = (*context, *continuation)[-self.max_length - 1 :]  # the last is only a label
            examples.append(Example(ids, max(len(ids) - len(continuation), 1)))
        return [(r.logp.sum().item(), bool(r.correct.all())) for r in self.evaluator.read(examples)]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """Each whole text's log-probability, summed over windows that fit the model."""

        def windows(text: str) -> list[tuple]:
            ids, start = self.tok_encode(text), self.prefix_token_id
            found = get_rolling_token_windows(ids, start, self.max_length, context_len=1)
            return [(None, *make_disjoint_window(window)) for window in found]

        texts = [windows(*request.args) for request in requests]
        scores = iter(self._loglikelihood_tokens([window for text in texts for window in text]))
        return [sum(logp for logp, _ in islice(scores, len(text))) for text in texts]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        prompts = [request.args[0] for request in requests]
        options = [normalize_gen_kwargs(request.args[1]) for request in requests]
        most = [option["max_gen_toks"] for option in options]
        replies = plain_text.continuations(self.evaluator, prompts, most)
        return list(
            map(plain_text.cut_at, replies, (option["until"] for option in options), strict=True)
        )
