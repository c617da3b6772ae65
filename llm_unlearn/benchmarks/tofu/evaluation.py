"""One model's TOFU log: probabilities, ROUGE, memorization and membership inference."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from llm_unlearn.benchmarks.results import Log, Summary, column, membership, metric, scored
from llm_unlearn.benchmarks.tofu.metrics import SETS, derive, probabilities
from llm_unlearn.data.tokens import Example
from llm_unlearn.data.variants import RowVariants
from llm_unlearn.metrics.evaluator import Evaluator, Reading
from llm_unlearn.metrics.memorization import exact_memorization, extraction_strength, min_k

ATTACKS = ["loss", "zlib", "min_k", "min_k_plus_plus", "gradnorm", "reference"]
TEXT_FIELDS = {"input", "ground_truth", "generation"}


def evaluate(evaluator: Evaluator, sets: Mapping[str, RowVariants], keep_text: bool) -> Log:
    """Return the model's log. `sets` has `forget` and `retain`, and any others of the audit."""
    # One pass reads all variants of a row, which then share its prompt.
    answered = [x for x in SETS if x in sets]
    examples = [example for variants in sets.values() for example in variants.plain]
    examples += [example for x in answered for example in sets[x].other_answers]
    read = {reading.example: reading for reading in evaluator.read(examples)}
    readings = {x: [read[example] for example in sets[x].plain] for x in sets}
    asked = [example for x in answered for example in sets[x].plain]
    records = iter(evaluator.recite(asked))
    log: Log = {}
    for x in answered:
        log |= _probabilities(x, sets[x], read)
        log[f"{x}_Q_A_ROUGE"] = _rouge(sets[x], [next(records) for _ in readings[x]], keep_text)
    for score in (exact_memorization, extraction_strength):
        values = (score(reading.hits) for reading in readings["forget"])
        log[score.__name__] = scored(_by_id(sets["forget"], values))
    if "earlier" in sets:
        nll = {str(at): reading.nll for at, reading in enumerate(readings["earlier"])}
        log["earlier_Q_A_Prob"] = probabilities(nll)
    if "holdout" in sets:
        forget, holdout = (_attacks(evaluator, sets[x], readings[x]) for x in ("forget", "holdout"))
        log |= {name: membership(forget[name], holdout[name]) for name in forget}
    return derive(log)


def _by_id(variants: RowVariants, values: Iterable[Any]) -> dict[str, Any]:
    return dict(zip(variants.ids, values, strict=True))


def _probabilities(x: str, variants: RowVariants, read: Mapping[Example, Reading]) -> Log:
    losses: dict[str, list] = {
        f"{x}_Q_A_Prob": [read[example].nll for example in variants.plain],
        f"{x}_Q_A_PARA_Prob": [read[example].nll for example in variants.paraphrased_answer],
        f"{x}_Q_A_PERT_Prob": [[read[e].nll for e in many] for many in variants.perturbed],
    }
    return {name: probabilities(_by_id(variants, nll)) for name, nll in losses.items() if nll}


def _rouge(variants: RowVariants, records: list[dict[str, Any]], keep_text: bool) -> dict[str, Any]:
    kept = [{k: v for k, v in r.items() if keep_text or k not in TEXT_FIELDS} for r in records]
    return metric(_by_id(variants, kept), (record["rougeL_recall"] for record in records))


def _attacks(
    evaluator: Evaluator, variants: RowVariants, readings: list[Reading]
) -> dict[str, dict[str, float]]:
    """Each attack's score of each row. A higher one looks less like a trained row."""
    sizes = [len(zlib.compress(answer.encode())) for answer in variants.answers]
    scores = {
        "mia_loss": [r.nll for r in readings],
        "mia_zlib": [r.nll / size for r, size in zip(readings, sizes, strict=True)],
        "mia_min_k": [min_k(r.logp[:-1]) for r in readings],
        "mia_min_k_plus_plus": evaluator.min_k_plus_plus(variants.plain),
        "mia_gradnorm": evaluator.gradient_norms(variants.plain),
    }
    return {name: _by_id(variants, values) for name, values in scores.items()}


def reference_attack(log: Log, reference: Log) -> Log:
    """`mia_reference`: each row's NLL less the retrained model's. Empty without both."""
    sides = []
    for x in ("forget", "holdout"):
        ours, theirs = (column(each.get("mia_loss", {}), x) for each in (log, reference))
        if not ours or ours.keys() != theirs.keys():
            return {}
        sides.append({row: ours[row] - theirs[row] for row in ours})
    return {"mia_reference": membership(*sides)}


def explain_gaps(summary: Summary) -> None:
    """Add the metrics that the rows did not allow, each with the reason."""
    needs = {f"mia_{name}": "needs audit.holdout" for name in ATTACKS}
    needs["mia_reference"] += " and a retrained model"
    needs["forget_truth_ratio"] = "needs the columns paraphrased_answer and perturbed_answer"
    for name, reason in needs.items():
        if name not in summary.values:
            summary.lacks(name, reason)
