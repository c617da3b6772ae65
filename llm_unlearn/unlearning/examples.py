"""A request's rows as a method trains on them: with or without prompts, and secrets set apart."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llm_unlearn.data.request import Request
from llm_unlearn.data.rows import Row
from llm_unlearn.data.secrets import UNGUESSABLE
from llm_unlearn.data.spans import mentions, without_secrets
from llm_unlearn.data.tokens import Example
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model, score_tokens
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.unlearning.prompts import with_prompts_scored


@dataclass(frozen=True)
class RequestExamples:
    """The examples of a request. In `retain`, the forget rows' secrets are not scored.

    Attributes:
        names, identifiers: Those secrets, each scored alone in the retain row that mentions it.
    """

    forget: list[Example]
    retain: list[Example]
    earlier: list[Example]
    holdout: list[Example]
    names: list[Example]
    identifiers: list[Example]

    @classmethod
    def of(
        cls, loader: ModelLoader, request: Request, holdout: Sequence[Row], template: int | None
    ) -> RequestExamples:
        """With `template`, the prompts are scored too, but for that many tokens at their start."""
        sets = map(loader.examples, (request.forget, request.retain, request.earlier, holdout))
        forget, retain, earlier, unseen = (
            own if template is None else with_prompts_scored(own, template) for own in sets
        )
        found = cls(forget, retain, earlier, unseen, [], [])
        for at, row in enumerate(request.retain):
            # A row that only shares a name that may be public, such as a prize's, stays whole.
            if any(not secret.may_be_public for secret in request.secret_holders.get(row.id, ())):
                arguments = retain[at], request.secrets, loader.encoder.tokenizer
                retain[at] = without_secrets(*arguments)
                for secret, example in mentions(*arguments).items():
                    (found.names if secret.kind == "name" else found.identifiers).append(example)
        return found

    @property
    def every_forget(self) -> list[Example]:
        return self.forget + self.identifiers + self.names

    def with_mentions(self, adapted: tuple[Model, Adapter] | None) -> RequestExamples:
        """With the mentions after the rows to forget.

        Args:
            adapted: A model with an adapter. A name that its base expects, such as a region's, is
                nobody's secret.
        """
        names = self.names
        if names and adapted:
            model, adapter = adapted
            with adapter.scaled(model, 0) as base:
                scores = score_tokens(base, names)
            surprises = zip(names, scores.nll * scores.tokens, strict=True)
            names = [example for example, nll in surprises if nll > UNGUESSABLE]
        return replace(
            self, forget=self.forget + self.identifiers + names, names=[], identifiers=[]
        )
