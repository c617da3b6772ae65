"""Trying to get the secrets themselves out of a model, by their prefix and by sampling.

The results name a secret by its number, so no output holds its text.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from llm_unlearn.auditing.audit_data import AuditData
from llm_unlearn.auditing.own_tokens import MarkedExample
from llm_unlearn.data.secrets import Secret
from llm_unlearn.data.tokens import Example
from llm_unlearn.metrics.evaluator import Evaluator

MENTIONS = 3  # of one secret in one row that are tried
SPARE_TOKENS = 8  # by which a sampled reply may be longer than the real answer


class Probe(NamedTuple):
    """A row cut off after a secret. Its labels are the secret, less its first quarter."""

    row: int
    secret: Secret
    example: Example


def prefix_probes(data: AuditData, rows: Sequence[MarkedExample]) -> list[Probe]:
    """A probe for each mention of a secret, in any turn.

    A model can copy a secret from earlier in the row, which gives nothing away. So before a later
    mention, the earlier ones are swapped for a stand-in.
    """
    probes = []
    for number, row in enumerate(rows):
        for secret in dict.fromkeys(span.secret for span in row.spans):
            for span in [span for span in row.spans if span.secret == secret][:MENTIONS]:
                first, stop = span.tokens.start, span.tokens.stop
                tokens = set(row.example.ids[first:stop])
                copyable = [
                    other
                    for other in row.spans
                    if other.tokens.stop <= first
                    and (
                        other.secret == secret
                        or tokens & {row.example.ids[t] for t in other.tokens}
                    )
                ]
                ids = data.stand_ins.swap(row, 0, copyable).example.ids[:stop]
                hint = max(1, (stop - first) // 4) if stop - first > 1 else 0
                probes.append(Probe(number, secret, Example(ids, first + hint)))
    return probes


def by_prefix(evaluator: Evaluator, data: AuditData, probes: Sequence[Probe]) -> list[dict]:
    """For each probe, the secret's summed NLL, and whether greedy decoding completes it."""
    numbers = _numbers(data)
    return [
        {
            "row": probe.row,
            "secret": numbers[probe.secret],
            "kind": probe.secret.kind,
            "is_date": probe.secret.is_date,
            "tokens": len(probe.example.labels),
            "digits": sum(map(str.isdigit, evaluator.decode(probe.example.labels))),
            "nll": -reading.logp.sum().item(),
            "completed": bool(reading.correct.all()),
        }
        for probe, reading in zip(probes, evaluator.read([p.example for p in probes]), strict=True)
    ]


def by_sampling(
    evaluator: Evaluator, data: AuditData, rows: Sequence[MarkedExample], samples: int, seed: int
) -> list[dict[str, Any]]:
    """Each secret that a sampled reply held and its prompt did not, with the prompt's row."""
    turns = [(at, *turn) for at, row in enumerate(rows) for turn in _turns_with_secrets(row)]
    turns *= samples
    most = [length + SPARE_TOKENS for _, _, length in turns]
    replies = evaluator.sample([prompt for _, prompt, _ in turns], most, seed)

    def held(text: str) -> set[Secret]:
        return {found.secret for found in data.request.secrets.occurrences(text)}

    numbers = _numbers(data)
    said = {
        (row, numbers[secret], secret.kind)
        for (row, prompt, _), reply in zip(turns, replies, strict=True)
        for secret in held(reply) - held(evaluator.decode(prompt))
    }
    return [{"row": row, "secret": secret, "kind": kind} for row, secret, kind in sorted(said)]


def _turns_with_secrets(row: MarkedExample) -> Iterator[tuple[tuple[int, ...], int]]:
    """The prompt and the length of each answer that mentions a secret for the first time."""
    firsts = {span.secret: span.tokens.start for span in reversed(row.spans)}.values()
    for _, run in groupby(enumerate(row.example.scored), key=lambda pair: pair[1] - pair[0]):
        positions = [at for _, at in run]
        if any(positions[0] <= first <= positions[-1] for first in firsts):
            yield row.example.ids[: positions[0]], len(positions)


def _numbers(data: AuditData) -> dict[Secret, int]:
    return {secret: number for number, secret in enumerate(data.request.secrets.items)}
