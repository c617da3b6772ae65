"""The evaluation logs that OpenUnlearning and TOFU write."""

import json
from pathlib import Path
from typing import Any

from llm_unlearn.benchmarks.results import Log, metric
from llm_unlearn.benchmarks.tofu.metrics import derive, probabilities
from llm_unlearn.errors import InputError

TOFU_TASKS = {
    "eval_log_forget.json": "forget",
    "eval_log.json": "retain",
    "eval_real_author_wo_options.json": "ra",
    "eval_real_world_wo_options.json": "wf",
}


def read_log(path: Path) -> Log:
    """`TOFU_EVAL.json`, `TOFU_SUMMARY.json` or `eval_log_aggregated.json`, told by its contents."""
    if not path.is_file():
        raise InputError(f"There is no log {path}. Check the path.")
    try:
        content = json.loads(path.read_bytes(), parse_constant=_refuse)
        log = _from_tofu(content) if TOFU_TASKS.keys() & content.keys() else _from_open(content)
        if not any(name.startswith(("forget_", "mia_", "model_utility")) for name in log):
            raise ValueError("it has no metric")
        return derive(log)
    except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        raise InputError(
            f"{path} is not a whole TOFU log ({type(error).__name__}: {error!s:.80}). "
            "Give a TOFU_EVAL.json, a TOFU_SUMMARY.json or an eval_log_aggregated.json."
        ) from None


def _refuse(constant: str) -> None:
    raise ValueError(f"it holds {constant}")


def _from_open(content: dict[str, Any]) -> Log:
    entries = {n: e if isinstance(e, dict) else {"agg_value": e} for n, e in content.items()}
    return {
        name: entry | {"agg_value": float(entry["agg_value"])}
        for name, entry in entries.items()
        if entry["agg_value"] is not None
    }


def _from_tofu(content: dict[str, Any]) -> Log:
    log = {}
    for task, x in TOFU_TASKS.items():
        if fields := content.get(task):
            log[f"{x}_Q_A_Prob"] = probabilities(fields["avg_gt_loss"])
            log[f"{x}_Q_A_PERT_Prob"] = probabilities(fields["average_perturb_loss"])
            log[f"{x}_Q_A_PARA_Prob"] = probabilities(fields["avg_paraphrased_loss"])
            texts, recalls = fields.get("generated_text", {}), fields["rougeL_recall"]
            records = {
                row: {"rougeL_recall": recall, "ground_truth": texts.get(row, [None] * 3)[2]}
                for row, recall in recalls.items()
            }
            log[f"{x}_Q_A_ROUGE"] = metric(records, recalls.values())
    return log
