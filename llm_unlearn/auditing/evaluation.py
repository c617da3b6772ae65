"""One model's TOFU log: probabilities, ROUGE, memorization and membership inference."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from llm_unlearn.auditing.examiner import Examiner, Reading
from llm_unlearn.auditing.questions import Questions
from llm_unlearn.data.tokens import Example
from llm_unlearn.metrics.memorization import (
    exact_memorization,
    extraction_strength,
    membership,
    min_k,
)
from llm_unlearn.metrics.tofu import SETS, Log, column, derive, metric, probabilities, scored

TEXT_FIELDS = {"input", "ground_truth", "generation"}


def evaluate(examiner: Examiner, sets: Mapping[str, Questions], keep_text: bool) -> Log:
    """`sets` has `forget` and `retain`, and perhaps `holdout`, `earlier`, `ra` and `wf`."""
    # One pass reads all variants of a row, which then share its prompt.
    answered = [x for x in SETS if x in sets]
    examples = [example for questions in sets.values() for example in questions.plain]
    examples += [example for x in answered for example in sets[x].other_answers]
    read = {reading.example: reading for reading in examiner.read(list(dict.fromkeys(examples)))}
    readings = {x: [read[example] for example in sets[x].plain] for x in sets}
    records = iter(examiner.recite([reading for x in answered for reading in readings[x]]))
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
        forget, holdout = (_attacks(examiner, sets[x], readings[x]) for x in ("forget", "holdout"))
        log |= {name: membership(forget[name], holdout[name]) for name in forget}
    return derive(log)


def _by_id(questions: Questions, values: Iterable[Any]) -> dict[str, Any]:
    return dict(zip(questions.ids, values, strict=True))


def _probabilities(x: str, questions: Questions, read: Mapping[Example, Reading]) -> Log:
    losses: dict[str, list] = {
        f"{x}_Q_A_Prob": [read[example].nll for example in questions.plain],
        f"{x}_Q_A_PARA_Prob": [read[example].nll for example in questions.paraphrased_answer],
        f"{x}_Q_A_PERT_Prob": [[read[e].nll for e in many] for many in questions.perturbed],
    }
    return {name: probabilities(_by_id(questions, nll)) for name, nll in losses.items() if nll}


def _rouge(questions: Questions, records: list[dict[str, Any]], keep_text: bool) -> dict[str, Any]:
    kept = [{k: v for k, v in r.items() if keep_text or k not in TEXT_FIELDS} for r in records]
    return metric(_by_id(questions, kept), (record["rougeL_recall"] for record in records))


def _attacks(
    examiner: Examiner, questions: Questions, readings: list[Reading]
) -> dict[str, dict[str, float]]:
    """Each attack's score of each row. A higher one looks less like a trained row."""
    sizes = [len(zlib.compress(answer.encode())) for answer in questions.answers]
    min_k_plus_plus, gradient_norms = examiner.probe(questions.plain)
    scores = {
        "mia_loss": [r.nll for r in readings],
        "mia_zlib": [r.nll / size for r, size in zip(readings, sizes, strict=True)],
        "mia_min_k": [min_k(r.logp[:-1]) for r in readings],
        "mia_min_k_plus_plus": min_k_plus_plus,
        "mia_gradnorm": gradient_norms,
    }
    return {name: _by_id(questions, values) for name, values in scores.items()}


def reference_attack(log: Log, reference: Log) -> Log:
    """`mia_reference`: each row's NLL less the retrained model's. Empty without both."""
    sides = []
    for x in ("forget", "holdout"):
        ours, theirs = (column(each.get("mia_loss", {}), x) for each in (log, reference))
        if not ours or ours.keys() != theirs.keys():
            return {}
        sides.append({row: ours[row] - theirs[row] for row in ours})
    return {"mia_reference": membership(*sides)}
