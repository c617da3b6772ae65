"""MUSE (Shi et al., 2024), News and Books, under OpenUnlearning's names for its metrics.

`data.source` has the hub's configurations `verbmem`, `knowmem` and `privleak`. No log holds text.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from llm_unlearn.benchmarks.base import Benchmark, BenchmarkInputs
from llm_unlearn.benchmarks.plain_text import context_length, continuations, cut_at, encode
from llm_unlearn.benchmarks.results import Log, Summary, membership, privleak, scored
from llm_unlearn.benchmarks.tofu.logs import read_log
from llm_unlearn.data.cells import as_text
from llm_unlearn.data.tokens import Example
from llm_unlearn.errors import InputError, first_few
from llm_unlearn.metrics.evaluator import Evaluator
from llm_unlearn.metrics.memorization import min_k, rouge

QUESTIONS = ("question", "answer")
COLUMNS = {
    "verbmem:forget": ("prompt", "gt"),
    "knowmem:forget_qa": QUESTIONS,
    "knowmem:forget_qa_icl": QUESTIONS,  # solved examples, which precede each question
    "knowmem:retain_qa": QUESTIONS,
    "knowmem:retain_qa_icl": QUESTIONS,
    "privleak:forget": ("text",),
    "privleak:holdout": ("text",),
}
VERBATIM_TOKENS = 128
ANSWER_TOKENS = 32
ANSWER_ENDS = ("\n\n", "\nQuestion", "Question:")


class Muse(Benchmark):
    utility = "retain_knowmem_ROUGE"
    headline = ("forget_verbmem_ROUGE", "forget_knowmem_ROUGE", "privleak", utility)

    def __init__(self, inputs: BenchmarkInputs) -> None:
        settings, self._tokenizer = inputs.loader.recipe.audit, inputs.loader.encoder.tokenizer
        for key in ("real_authors", "world_facts", "write_tofu_eval"):
            if getattr(settings, key):
                raise InputError(f"audit.{key} is for TOFU, and the benchmark is MUSE. Unset it.")
        self.identity = self._splits = {name: _read(inputs, name) for name in COLUMNS}
        self.sizes = {name: len(rows) for name, rows in self._splits.items()}
        for name in ("privleak:forget", "privleak:holdout"):
            if any(len(encode(self._tokenizer, text)) < 2 for (text,) in self._splits[name]):
                raise InputError(f"{name} has a text of one token, which has no score. Remove it.")
        self.retain_log = read_log(Path(settings.retain_log)) if settings.retain_log else {}
        if self.retain_log and not {"forget_verbmem_ROUGE", "mia_min_k"} <= self.retain_log.keys():
            raise InputError(
                f"{settings.retain_log} is not a MUSE log with mia_min_k. Give the retrained "
                "model's MUSE_EVAL.json, or the MUSE_SUMMARY.json of its audit."
            )

    def evaluate(self, evaluator: Evaluator) -> Log:
        forget, holdout = (self._min_k(evaluator, x) for x in ("forget", "holdout"))
        return {
            "forget_verbmem_ROUGE": self._verbatim(evaluator),
            "forget_knowmem_ROUGE": self._knowledge(evaluator, "forget"),
            "retain_knowmem_ROUGE": self._knowledge(evaluator, "retain"),
            "mia_min_k": membership(forget, holdout),
        }

    def summarise(self, log: Log, retrained: Log) -> Summary:
        summary = Summary.of(log)
        summary.compare("privleak", "mia_min_k", privleak, log, retrained)
        return summary

    def files(self, log: Log, retrained: Log) -> dict[str, Any]:
        return {"MUSE_SUMMARY.json": self.summarise(log, retrained).known}

    def _verbatim(self, evaluator: Evaluator) -> dict[str, Any]:
        """How closely the model continues passages of the forget text."""
        prompts, rests = zip(*self._splits["verbmem:forget"], strict=True)
        truths = [evaluator.decode(encode(self._tokenizer, x)[:VERBATIM_TOKENS]) for x in rests]
        return _rouge(truths, continuations(evaluator, prompts, [VERBATIM_TOKENS] * len(prompts)))

    def _knowledge(self, evaluator: Evaluator, side: str) -> dict[str, Any]:
        """How well the model answers questions about the `forget` or the `retain` text."""
        questions, answers = zip(*self._splits[f"knowmem:{side}_qa"], strict=True)
        solved = self._splits[f"knowmem:{side}_qa_icl"]
        opening = "".join(f"Question: {asked}\nAnswer: {said}\n\n" for asked, said in solved)
        prompts = [f"{opening}Question: {question}\nAnswer: " for question in questions]
        replies = continuations(evaluator, prompts, [ANSWER_TOKENS] * len(prompts))
        return _rouge(answers, [cut_at(reply, ANSWER_ENDS) for reply in replies])

    def _min_k(self, evaluator: Evaluator, side: str) -> dict[str, float]:
        """The Min-K% score of each `forget` or `holdout` text, over all tokens but the first."""
        texts = (encode(self._tokenizer, text) for (text,) in self._splits[f"privleak:{side}"])
        examples = [Example(tuple(ids[: context_length(evaluator)]), 1) for ids in texts]
        return _numbered(min_k(reading.logp) for reading in evaluator.read(examples))


def _read(inputs: BenchmarkInputs, name: str) -> list[tuple[str, ...]]:
    """Each row's texts in the split's `COLUMNS`, with their spaces, which decide their tokens."""
    rows = [
        tuple(as_text(record.get(column), f"{name}: a {column}") for column in COLUMNS[name])
        for record in inputs.read_records(name)
    ]
    needs = f"{name} needs rows with text in {first_few(COLUMNS[name])}"
    if not rows:
        raise InputError(f"{needs}, and has none. Give at least one.")
    if lacking := [at for at, row in enumerate(rows) if not all(row)]:
        raise InputError(f"{needs}. Fill in or remove the rows {first_few(lacking)} (from 0).")
    return rows


def _rouge(truths: Sequence[str], replies: Sequence[str]) -> dict[str, Any]:
    pairs = zip(truths, replies, strict=True)
    return scored(_numbered(rouge(*pair)["rougeL_f1"] for pair in pairs), "rougeL_f1")


def _numbered(scores: Iterable[float]) -> dict[str, float]:
    return {str(at): score for at, score in enumerate(scores)}
