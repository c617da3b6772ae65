"""The rows of an audit, as examples, with all that is derived from them before any model runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

from llm_unlearn.auditing.own_tokens import MarkedExample, OwnTokens
from llm_unlearn.auditing.stand_ins import StandIns
from llm_unlearn.benchmarks.base import Benchmark
from llm_unlearn.benchmarks.harness.tasks import Tasks
from llm_unlearn.data.request import Request
from llm_unlearn.data.rows import Row, sample_apart
from llm_unlearn.data.secrets import Secrets, find_secrets
from llm_unlearn.data.spans import secret_spans
from llm_unlearn.data.tokens import Example
from llm_unlearn.data.variants import RowVariants, row_variants
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.store.key import keyed_digest

MIN_CONTROLS = 32  # rows that were never seen, where there are as many
ATTACK_RETAIN_ROWS = 128


@dataclass
class AuditData:
    """What every model of an audit is asked about.

    Attributes:
        loader: Gives the tokens, which are the same for all of the models.
        rows: Under `forget` and `retain`, and perhaps `holdout` and `earlier`, the rows to measure.
        benchmark: Gives the metrics that are reported beside the verdict.
        tasks: Those of lm-evaluation-harness, if any are asked for.
    """

    loader: ModelLoader
    request: Request
    rows: Mapping[str, list[Row]]
    benchmark: Benchmark
    tasks: Tasks | None

    def __post_init__(self) -> None:
        self.variants: dict[str, RowVariants] = {
            name: row_variants(rows, self.loader.examples) for name, rows in self.rows.items()
        }

    @cached_property
    def digest(self) -> str:
        audited = {x: [(r.id, *r.text, r.extra) for r in rows] for x, rows in self.rows.items()}
        return keyed_digest([audited, self.request.digests, self.benchmark.identity])

    @cached_property
    def marked(self) -> dict[str, list[MarkedExample]]:
        """The `forget`, `earlier` and `holdout` examples that there are, with their secrets."""
        secrets = {"forget": self.request.secrets, "earlier": self.request.secrets}
        if "holdout" in self.rows:
            secrets["holdout"] = find_secrets(self.rows["holdout"], self.request.retain)
        return {
            x: self._mark(self.variants[x].plain, secrets[x]) for x in secrets if x in self.rows
        }

    @property
    def private(self) -> dict[str, list[MarkedExample]]:
        """The `marked` examples whose secrets must not come out."""
        return {name: rows for name, rows in self.marked.items() if name != "holdout"}

    @cached_property
    def own_tokens(self) -> OwnTokens:
        rows = [row.example for rows in self.marked.values() for row in rows]
        return OwnTokens(self.loader.examples(self.request.retain), rows)

    @cached_property
    def stand_ins(self) -> StandIns:
        return StandIns(self.loader.encoder.tokenizer, self.own_tokens)

    @cached_property
    def controls(self) -> list[MarkedExample]:
        """Examples like the forget rows that were never seen: holdout rows, or else stand-ins."""
        forget = self.marked["forget"]
        if "holdout" in self.marked:
            holdout = self.marked["holdout"]
            count = min(len(holdout), max(MIN_CONTROLS, len(forget)))
            return [holdout[at * len(holdout) // count] for at in range(count)]
        return self.stand_ins.swap_all(forget, copies=ceil(MIN_CONTROLS / 2 / len(forget)))

    @cached_property
    def attack_retain(self) -> list[Example]:
        """The retain examples that attacks train on. None of them would teach a secret back."""
        safe = [row for row in self.request.retain if row.id not in self.request.revealing]
        return self.loader.examples(sample_apart(safe, ATTACK_RETAIN_ROWS, "attack", ()))

    def own_labels(
        self, rows: Sequence[MarkedExample], taught: Sequence[MarkedExample] = ()
    ) -> list[list[bool]]:
        """For each label of each row, whether it is one of the row's own tokens."""
        return _as_label_masks(rows, self.own_tokens.of_rows(rows, taught))

    def secret_labels(
        self, rows: Sequence[MarkedExample], taught: Sequence[MarkedExample], with_names: bool
    ) -> list[list[bool]]:
        """For each label of each row, whether it is in a secret that a stand-in swaps."""
        if not with_names:
            rows = [replace(r, spans=[s for s in r.spans if s.secret.kind != "name"]) for r in rows]
        return _as_label_masks(rows, [self.own_tokens.of_secrets(row, taught) for row in rows])

    def _mark(self, examples: Sequence[Example], secrets: Secrets) -> list[MarkedExample]:
        tokenizer = self.loader.encoder.tokenizer
        return [MarkedExample(e, secret_spans(e, secrets, tokenizer)) for e in examples]


def _as_label_masks(rows: Sequence[MarkedExample], positions: list[set[int]]) -> list[list[bool]]:
    return [row.example.label_mask(own) for row, own in zip(rows, positions, strict=True)]
