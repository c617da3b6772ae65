"""Are the model's outputs as near to a retrained model's as another retraining's are?"""

from llm_unlearn.auditing.answers import Answer, Case, unanswered


def near_retrained(case: Case) -> Answer:
    tolerance = case.tolerance.near_retrained
    ratios = {split: case.kl[split] / floor for split, floor in case.floor_kl.items() if floor}
    if not ratios:
        needs = "two retrained models, whose distance is the yardstick"
        return unanswered(tolerance, needs, "If you have them, give --reference twice.")
    split = max(ratios, key=ratios.__getitem__)
    value = ratios[split]
    reason = (
        f"On the {split} rows, the model is {value:.1f} times as far from the retrained one as "
        "another retraining is, by KL divergence."
    )
    retry = "" if value <= tolerance else "If the outputs must be those of a retraining, retrain."
    return Answer(value <= tolerance, value, tolerance, reason, retry, details=ratios)
