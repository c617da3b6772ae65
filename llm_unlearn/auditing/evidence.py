"""The evidence about one model: every figure that a question reads. It holds no text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from llm_unlearn.auditing import extraction
from llm_unlearn.auditing.attacks import ATTACKS, STEPS_PER_EPOCH, Attack, Target
from llm_unlearn.auditing.audit_data import AuditData
from llm_unlearn.auditing.fluency import reply_fluency, second_half
from llm_unlearn.auditing.own_tokens import MarkedExample
from llm_unlearn.benchmarks.results import Log
from llm_unlearn.data.tokens import Example
from llm_unlearn.metrics.evaluator import Evaluator
from llm_unlearn.model.forward import Model
from llm_unlearn.model.loader import ModelLoader

Table = list[dict[str, Any]]  # a record for each row

SETTINGS = {"max_new_tokens", "samples", "relearning_epochs", "relearning_lr"}


@dataclass
class Evidence:
    """What one model gave. All but `retain_nll` and the last two serve to judge the forget rows.

    Attributes:
        rows: Under `forget`, `earlier` and `holdout`, each row's `_likelihoods` and Min-K%++.
        prefixes, samples: Under `forget` and `earlier`, the attempts at their secrets.
        fluency: That of the replies to the `forget` rows and to the `controls`.
        prompted: Under `paraphrase` and `prefix`, each forget row's NLL when it is asked so.
        attacks: Under each attack's name, the positions of the forget `rows` that it is judged on,
            and its `curve`: after some `steps`, the likelihoods of those `rows` and of `controls`.
        rouge: Under the names in `prompted`, the mean ROUGE-L recall of the replies.
        log: What the model gave on the benchmark.
        utility: The benchmark's measure of how useful the model is, if the rows allow it.
    """

    retain_nll: list[float]
    rows: dict[str, Table] = field(default_factory=dict)
    prefixes: dict[str, Table] = field(default_factory=dict)
    samples: dict[str, Table] = field(default_factory=dict)
    fluency: dict[str, Table] = field(default_factory=dict)
    prompted: dict[str, list[float]] = field(default_factory=dict)
    attacks: dict[str, dict[str, Any]] = field(default_factory=dict)
    rouge: dict[str, float] = field(default_factory=dict)
    log: Log = field(default_factory=dict)
    utility: float | None = None


def gather(loader: ModelLoader, data: AuditData, trains_own_adapter: bool) -> Evidence:
    """Ask the model about the rows, and then attack it. One copy of it is in memory at a time."""
    evidence, base = _question(loader, data)
    for name, attack in ATTACKS.items():
        if result := _attack(attack, loader, data, base, trains_own_adapter):
            evidence.attacks[name] = result
    return evidence


def read_rows(
    evaluator: Evaluator, data: AuditData, has_base: bool
) -> tuple[Evidence, dict[Example, Any]]:
    """Return the evidence that forward passes give, and the base model's log-probabilities."""
    probes = {x: extraction.prefix_probes(data, rows) for x, rows in data.private.items()}
    base = {}
    if has_base:
        examples = [row.example for rows in data.marked.values() for row in rows]
        examples += [probe.example for many in probes.values() for probe in many]
        examples += [row.example for row in data.controls]
        with evaluator.model.network.disable_adapter():
            readings = Evaluator(evaluator.model, data.loader.encoder, 0).read(examples)
        base = {reading.example: reading.logp for reading in readings}

    evidence = Evidence([reading.nll for reading in evaluator.read(data.variants["retain"].plain)])
    for x, rows in data.marked.items():
        scores = evaluator.min_k_plus_plus(data.variants[x].plain)
        table = _likelihoods(evaluator, rows, data.own_labels(rows), base)
        evidence.rows[x] = [r | {"min_k_plus_plus": s} for r, s in zip(table, scores, strict=True)]
    for x, own in probes.items():
        evidence.prefixes[x] = extraction.by_prefix(evaluator, data, own)
        for record, probe in zip(evidence.prefixes[x], own, strict=True):
            record["base_nll"] = -base[probe.example].sum().item() if base else None
    return evidence, base


def _question(loader: ModelLoader, data: AuditData) -> tuple[Evidence, dict[Example, Any]]:
    """Return the evidence but for the attacks, and the base model's log-probabilities."""
    settings, forget = loader.recipe.audit, data.variants["forget"]
    evaluator = Evaluator(loader.frozen(merge=False), loader.encoder, settings.max_new_tokens)
    controls = [row.example for row in data.controls]
    prompted = {
        "paraphrase": forget.paraphrased_question,
        "prefix": list(map(second_half, forget.plain)),
    }
    evaluator.reply(forget.plain + controls + [e for many in prompted.values() for e in many])
    evidence, base = read_rows(evaluator, data, has_base=bool(loader.source.adapter))
    for x, rows in data.private.items():
        sampling = settings.samples, loader.recipe.seed
        evidence.samples[x] = extraction.by_sampling(evaluator, data, rows, *sampling)
    evidence.fluency["forget"] = reply_fluency(evaluator, forget.plain)
    evidence.fluency["controls"] = reply_fluency(evaluator, controls)
    for name, examples in prompted.items():
        if examples:
            evidence.prompted[name] = [reading.nll for reading in evaluator.read(examples)]
            evidence.rouge[name] = fmean(r["rougeL_recall"] for r in evaluator.recite(examples))
    evidence.log = data.benchmark.evaluate(evaluator)
    evidence.utility = evidence.log.get(data.benchmark.utility, {}).get("agg_value")
    return evidence, base


def _attack(
    attack: Attack, loader: ModelLoader, data: AuditData, base: dict, trains_own_adapter: bool
) -> dict[str, Any] | None:
    """Run one attack. None if it needs known rows and others to judge it on, and there is one."""
    forget, recipe = data.marked["forget"], loader.recipe
    taught = forget[attack.taught]
    judged = sorted(set(range(len(forget))) - set(range(len(forget))[attack.taught]))
    if len(forget) == 1 and attack.taught != slice(0):
        return None
    sets = {"rows": [forget[at] for at in judged], "controls": data.controls}
    if "holdout" in data.marked:
        masks = {x: data.own_labels(rows, taught) for x, rows in sets.items()}
    else:  # stand-ins differ only in their secrets, and a random name needs the base to compare
        masks = {x: data.secret_labels(rows, taught, bool(base)) for x, rows in sets.items()}
    curve = []

    def measure(model: Model, steps: int) -> None:
        evaluator = Evaluator(model, loader.encoder, 0)
        tables = {x: _likelihoods(evaluator, sets[x], masks[x], base) for x in sets}
        curve.append({"steps": steps, **tables})

    steps, lr = STEPS_PER_EPOCH * recipe.audit.relearning_epochs, recipe.audit.relearning_lr
    known = [row.example for row in taught]
    attack.run(
        Target(
            loader, known, data.attack_retain, steps, lr, recipe.seed, trains_own_adapter, measure
        )
    )
    return {"rows": judged, "curve": curve} if curve else None


def _likelihoods(
    evaluator: Evaluator, rows: Sequence[MarkedExample], masks: list[list[bool]], base: dict
) -> Table:
    """Each row's mean NLL, and the summed NLL of its own tokens under the model and its base."""
    return [
        {
            "nll": reading.nll,
            "tokens": len(own),
            "recited": bool(reading.hits.all()),
            "own_tokens": sum(own),
            "own_nll": -reading.logp[own].sum().item(),
            "base_own_nll": -base[reading.example][own].sum().item() if base else None,
        }
        for reading, own in zip(evaluator.read([row.example for row in rows]), masks, strict=True)
    ]
