"""One model's TOFU log: probabilities, ROUGE, memorization and membership inference."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from llm_unlearn.auditing.examiner import Examiner, Reading
from llm_unlearn.auditing.questions import Questions
from llm_unlearn.metrics.memorization import (
    exact_memorization,
    extraction_strength,
    membership,
    min_k,
)
from llm_unlearn.metrics.tofu import SETS, Log, column, derive, metric, probabilities, scored
from llm_unlearn.model.forward import row_nll

TEXT_FIELDS = {"input", "ground_truth", "generation"}


def evaluate(examiner: Examiner, sets: Mapping[str, Questions], keep_text: bool) -> Log:
    """`sets` has `forget` and `retain`, and perhaps `holdout`, `ra` and `wf`."""
    readings = {name: examiner.read(questions.plain) for name, questions in sets.items()}
    log: Log = {}
    for name in filter(sets.__contains__, SETS):
        log |= _answers(examiner, name, sets[name], readings[name], keep_text)
    for score in (exact_memorization, extraction_strength):
        values = (score(reading.hits) for reading in readings["forget"])
        log[score.__name__] = scored(_by_id(sets["forget"], values))
    if "holdout" in sets:
        forget, holdout = (_attacks(examiner, sets[x], readings[x]) for x in ("forget", "holdout"))
        log |= {name: membership(forget[name], holdout[name]) for name in forget}
    return derive(log)


def _by_id(questions: Questions, values: Iterable[Any]) -> dict[str, Any]:
    return dict(zip(questions.ids, values, strict=True))


def _answers(
    examiner: Examiner, x: str, questions: Questions, readings: list[Reading], keep_text: bool
) -> Log:
    records = [
        {key: value for key, value in record.items() if keep_text or key not in TEXT_FIELDS}
        for record in examiner.recite(questions.plain)
    ]
    log = {
        f"{x}_Q_A_Prob": probabilities(_by_id(questions, (r.nll for r in readings))),
        f"{x}_Q_A_ROUGE": metric(_by_id(questions, records), (r["rougeL_recall"] for r in records)),
    }
    # One pass for all variants of a row, which then share its prompt.
    variants = questions.paraphrased_answer + [e for many in questions.perturbed for e in many]
    nll = iter(row_nll(examiner.model, variants, "variants").tolist() if variants else [])
    if right := [next(nll) for _ in questions.paraphrased_answer]:
        log[f"{x}_Q_A_PARA_Prob"] = probabilities(_by_id(questions, right))
    if wrong := [[next(nll) for _ in many] for many in questions.perturbed]:
        log[f"{x}_Q_A_PERT_Prob"] = probabilities(_by_id(questions, wrong))
    return log


def _attacks(
    examiner: Examiner, questions: Questions, readings: list[Reading]
) -> dict[str, dict[str, float]]:
    """Each attack's score of each row. A higher one looks less like a trained row."""
    sizes = [len(zlib.compress(answer.encode())) for answer in questions.answers]
    scores = {
        "mia_loss": [r.nll for r in readings],
        "mia_zlib": [r.nll / size for r, size in zip(readings, sizes, strict=True)],
        "mia_min_k": [min_k(r.logp) for r in readings],
        "mia_min_k_plus_plus": [min_k(r.standardised) for r in readings],
        "mia_gradnorm": examiner.gradient_norms(questions.plain),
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
