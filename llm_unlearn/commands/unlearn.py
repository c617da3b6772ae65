"""`unlearn`: one method, with one seed."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from llm_unlearn.commands.job import Job
from llm_unlearn.commands.methods import checked_configs, runner_for
from llm_unlearn.commands.resumable import train_resumably
from llm_unlearn.curvature.forget_rows import largest_stable_weight
from llm_unlearn.data.rows import sample_apart
from llm_unlearn.errors import OutcomeError
from llm_unlearn.model.forward import row_nll
from llm_unlearn.model.saving import save_trained
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.progress import log
from llm_unlearn.scores.table import forecast_columns
from llm_unlearn.store.ledger import Ledger
from llm_unlearn.store.steps import Workspace, require_replaceable
from llm_unlearn.training.phases import Phase, Training, steps_of
from llm_unlearn.unlearning.config import MethodConfig
from llm_unlearn.unlearning.outcome import Outcome, holds_good_result
from llm_unlearn.unlearning.protection import forecast_rows, named_rows
from llm_unlearn.unlearning.record import request_record
from llm_unlearn.unlearning.runner import MethodRunner
from llm_unlearn.unlearning.spot_checks import recited_secrets, retention

STAGE = "unlearn"
WATCHED_ROWS = 16  # enough retain rows to tell a collapse
STABILITY_DAMPING = 0.1
EDIT_COST = 1.5  # of a forget row in an edit, as a multiple of a row in training


def unlearn(job: Job, out: Path) -> Outcome:
    (config,) = checked_configs(job, [job.recipe.unlearn.method])
    distributed.on_rank_zero(lambda: require_replaceable(out.resolve(), STAGE))
    job.ledger.require_covers(out, job.request.forget)
    runner = runner_for(job, job.split_loader)
    runner.check(config)

    merge = not job.loader.source.adapter  # a separate adapter could simply be taken off again
    folder, outcome = unlearn_step(
        job, runner, config, job.recipe.seed, out, merge, _beside_if_worse
    )

    if outcome.recited_secrets:
        log.warning(
            "WARNING: The model still completes %d numbers or addresses of the forget rows. Do not "
            "release it unless it passes the audit.",
            outcome.recited_secrets,
        )
    if outcome.fault:
        message = f"{outcome.fault}\nThe failed result is in {folder}."
        if job.recipe.outcome.strict is not False:
            raise OutcomeError(f"{outcome}\n{message}", outcome)
        log.warning("WARNING: %s", message)
    return outcome


def unlearn_step(
    job: Job,
    runner: MethodRunner,
    config: MethodConfig,
    seed: int,
    out: Path,
    merge: bool,
    destination: Callable[[Path, Path], Path],
) -> tuple[Path, Outcome]:
    """Write an adapter or, with `merge`, a whole model. Returns its folder and the outcome."""
    recipe, request, earlier = job.recipe, job.request, job.ledger
    protected, encoder = _protected_rows(runner, config), runner.loader.encoder

    def build(work: Workspace) -> None:
        avoided = runner.curvature_spec(config).rows + [request.retain[at] for at in protected]
        watched = runner.loader.examples(
            sample_apart(request.public_retain, WATCHED_ROWS, "watch", avoided)
        )
        stable_weight = _stable_weight(runner, config)
        with runner.inputs(config, seed, STAGE, protected) as inputs:
            model, adapter, phases = inputs.model, inputs.adapter, config.phases(inputs)
            _advise_on_erase(runner, config, phases)
            before = retention(model, encoder, watched)
            save = partial(save_trained, model.network, runner.loader, merge=merge)
            history = train_resumably(job, work, model, adapter, phases, STAGE, save)
            save(work.out)
            if merge and recipe.model.export_dtype == "checkpoint":  # judge the rounded weights
                model = runner.loader.reference(str(work.out)).frozen()
            asked = slice(len(request.forget))  # without the mentions in retain rows
            after = retention(model, encoder, watched)
            last = int(history[-1]["phase"])
            outcome = Outcome(
                forget_before=inputs.forget_nll[asked].mean().item(),
                forget_after=row_nll(model, inputs.forget[asked], "forget rows").mean().item(),
                retain_before=before.nll,
                retain_after=after.nll,
                recall_before=before.recall,
                recall_after=after.recall,
                recited_secrets=recited_secrets(model, encoder, runner.forget, request.secrets),
                vocabulary=len(encoder.tokenizer),
                steps=len(history),
                stopped_by=phases[last].stopped_by(steps_of(history, last)) or "",
                goal=inputs.goals.nll[asked].mean().item() if inputs.goals else None,
                judge=inputs.goals.source if inputs.goals else None,
                largest_stable_weight=stable_weight,
                only_suppressed="adapter" not in config.reads,
            ).judged(recipe.outcome, is_exact="training" in config.reads)
            forgotten = request.earlier + ([] if outcome.fault else request.forget)
            record = request_record(runner, config, phases, history) | {"outcome": asdict(outcome)}
            traces = earlier.traces | (set() if outcome.fault else request.secrets.traces())
            ledger = earlier.plus(forgotten, request.retain)
            ledger = replace(ledger, last_request=record, traces=traces)
            distributed.on_rank_zero(lambda: ledger.write(work.out))
            distributed.on_rank_zero(lambda: outcome.write(work.out))

    inputs = runner.describe(config) | {"seed": seed, "protected": protected}
    inputs["merged"] = merge and recipe.model.export_dtype
    inputs |= recipe.outcome.model_dump(exclude={"strict"})
    if _wants_stability(runner, config):
        inputs["stability"] = recipe.curvature.model_dump(exclude={"dir", "damping"})
    folder = job.store.ensure(STAGE, out, inputs, build, destination)
    return folder, Outcome(**Ledger.read([folder]).last_request["outcome"])


def _beside_if_worse(new: Path, out: Path) -> Path:
    """A failed result never replaces a good one."""
    is_worse = holds_good_result(out) and not holds_good_result(new)
    return out.with_name(f"{out.name}.failed") if is_worse else out


def _advise_on_erase(runner: MethodRunner, config: MethodConfig, phases: Sequence[Phase]) -> None:
    """Say so if trained rows are missing, or if `retrain` would train on no more rows."""
    (settings, rows), request = runner.origin, runner.request
    if config.method != "erase" or not settings:
        return
    if rows is not None and request.size < rows:
        log.warning(
            "WARNING: The adapter has learned at least %d rows, and %d are given. erase damages "
            "those that it cannot repair, so give every row to keep.",
            rows,
            request.size,
        )
        return
    certain = [phase for phase in phases if isinstance(phase, Training) and not phase.is_needed]
    repaired = sum(len(batch) for x in certain for term in x.terms for batch in term.batches)
    cost = repaired + EDIT_COST * config.epochs * len(request.forget)
    if settings["epochs"] * len(request.retain) <= cost:
        log.warning("On so few rows, --method retrain costs no more than erase, and is exact.")


def _protected_rows(runner: MethodRunner, config: MethodConfig) -> list[int]:
    settings, request = runner.recipe.protect, runner.request
    rows = named_rows(settings, request)
    if settings.rows and not settings.ranking:
        runner.check_ranking(config)
        risk = forecast_columns(runner, config)["forecast"][len(request.forget) :]
        rows += forecast_rows(risk, settings.rows, request)
    return list(dict.fromkeys(rows))


def _wants_stability(runner: MethodRunner, config: MethodConfig) -> bool:
    return (
        runner.recipe.unlearn.stability and config.method == "graddiff" and config.trains_on_retain
    )


def _stable_weight(runner: MethodRunner, config: MethodConfig) -> float | None:
    """GradDiff's largest stable forget weight, if the recipe asks for it."""
    if not _wants_stability(runner, config):
        return None
    runner.curvature_spec().require_room()
    curvature = runner.curvature(STAGE)
    ratio = largest_stable_weight(*runner.load(), curvature, STABILITY_DAMPING, runner.forget)
    return ratio * config.retain_weight
