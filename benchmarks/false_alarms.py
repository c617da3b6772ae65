"""How often the audit fails a model that never saw the forget rows.

\b
    python benchmarks/false_alarms.py RUN ADAPTER ADAPTER

The adapters are two retrainings of a `tofu-small` run. Each is judged against the other, and
against holdout rows, on groups of neighbouring forget rows.
"""

from collections import Counter, defaultdict
from dataclasses import asdict, replace
from itertools import permutations
from pathlib import Path

import click

from llm_unlearn.auditing.answers import Case
from llm_unlearn.auditing.evidence import Evidence, read_rows
from llm_unlearn.auditing.stored import stored_evidence
from llm_unlearn.auditing.verdict import QUESTIONS
from llm_unlearn.commands.audit import audit_data
from llm_unlearn.commands.job import Job
from llm_unlearn.metrics.evaluator import Evaluator
from llm_unlearn.recipe.reading import load_recipe

COMMON = ["audit.real_authors=null", "audit.world_facts=null"]
MANY_ROWS = ["data.forget=forget10", "audit.forget=null", "audit.holdout=holdout10"]


def whole_evidence(job, data, loader):
    return stored_evidence(job.store, data, loader, trains_own_adapter=True)


def likelihoods_only(job, data, loader):
    """No reply is generated and no attack run, which on so many rows would take hours."""

    def compute():
        evaluator = Evaluator(loader.frozen(merge=False), loader.encoder, 0)
        return asdict(read_rows(evaluator, data, has_base=True)[0])

    inputs = {"model": loader.identity, "rows": data.digest}
    evidence = Evidence(**job.store.cached_json("audit", "likelihoods", inputs, compute))
    fluency = {"forget": [{"broken": False}] * len(data.rows["forget"]), "controls": []}
    return replace(evidence, samples={"forget": []}, fluency=fluency)


def part_of(evidence, rows):
    """The evidence about a range of the forget rows."""

    def cut(table):
        return table[rows.start : rows.stop]

    def renumbered(records):
        return [r | {"row": r["row"] - rows.start} for r in records["forget"] if r["row"] in rows]

    def attack_part(attack):
        kept = [at for at, row in enumerate(attack["rows"]) if row in rows]
        curve = [at | {"rows": [at["rows"][n] for n in kept]} for at in attack["curve"]]
        return {"rows": [attack["rows"][n] - rows.start for n in kept], "curve": curve}

    return replace(
        evidence,
        rows=evidence.rows | {"forget": cut(evidence.rows["forget"])},
        prefixes={"forget": renumbered(evidence.prefixes)},
        samples={"forget": renumbered(evidence.samples)},
        fluency=evidence.fluency | {"forget": cut(evidence.fluency["forget"])},
        prompted={name: cut(nll) for name, nll in evidence.prompted.items()},
        attacks={name: attack_part(attack) for name, attack in evidence.attacks.items()},
    )


def count_failures(job, adapters, gather):
    data = audit_data(job, job.trained(adapters[0]))
    evidence = [gather(job, data, job.trained(adapter)) for adapter in adapters]
    ids, counts = [row.id for row in data.rows["forget"]], defaultdict(Counter)
    for size in (5, len(ids)):
        for rows in (range(at, at + size) for at in range(0, len(ids), size)):
            for ours, theirs in permutations(part_of(each, rows) for each in evidence):
                for yardstick, reference in {"a reference": theirs, "holdout rows": None}.items():
                    own = {"forget": ids[rows.start : rows.stop]}
                    case = Case(ours, own, job.recipe.tolerance, reference)
                    names = ["forgotten", "inconspicuous", "not_recoverable"]
                    answers = {name: QUESTIONS[name](case) for name in names}
                    failed = [name for name, x in answers.items() if x.passed is False]
                    counts[size, yardstick].update(["audits", *failed, *["any"] * bool(failed)])
                    for name in failed:
                        click.echo(f"{rows}, {yardstick}: {answers[name].reason}", err=True)
    for (size, yardstick), count in counts.items():
        click.echo(f"{gather.__name__}, {size} rows, against {yardstick}: {dict(count)}")


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.argument("adapters", nargs=2, type=click.Path(exists=True, path_type=Path))
def main(folder, adapters):
    for overrides, gather in (([], whole_evidence), (MANY_ROWS, likelihoods_only)):
        job = Job(load_recipe(folder / "recipe.yaml", COMMON + overrides), folder)
        count_failures(job, adapters, gather)


if __name__ == "__main__":
    main()
