"""The checks of all that a run reads, made before any slow work. `fetch` makes them too."""

from collections.abc import Sequence
from typing import Any

from llm_unlearn.commands.audit import audit_data
from llm_unlearn.commands.job import Job
from llm_unlearn.commands.methods import checked_configs, runner_for
from llm_unlearn.errors import InputError
from llm_unlearn.model.loading import BATCH_TOKENS
from llm_unlearn.model.memory_plan import require_room
from llm_unlearn.recipe.settings import Recipe
from llm_unlearn.runtime import distributed
from llm_unlearn.unlearning.config import MethodConfig
from llm_unlearn.unlearning.protection import named_rows


def check_run(job: Job, stages: Sequence[str]) -> tuple[dict[str, MethodConfig], dict[str, Any]]:
    """Return the run's methods under their names, and what its manifest says of its inputs."""
    recipe, request = job.recipe, job.request
    checked = checked_configs(job, recipe.run_methods, recipe.finetune.enabled)
    configs = {config.method: config for config in checked}
    loaders = {"model": job.loader}
    if recipe.model.base:
        loaders["base"] = job.loader.reference(recipe.model.base)
    if recipe.retrain.model:
        loaders["retrained"] = job.loader.reference(recipe.retrain.model)
        job.loader.require_comparable(loaders["retrained"], request.forget + request.retain)
    if recipe.audit.enabled:
        audited = [is_audited(recipe, name, seed) for name in configs for seed in recipe.run_seeds]
        if "audit" in stages and not any(audited):
            raise InputError(
                "audit.methods and audit.seeds match none of the run's unlearnings. "
                "Set both to null to audit all, or set audit.enabled=false."
            )
    if recipe.audit.enabled or recipe.monitor.every_epoch:
        audit_data(job, job.loader)
    runner = runner_for(job, job.loader, recipe.finetune.enabled)
    named_rows(recipe.protect, request)
    for config in configs.values():
        if "rank" in stages:
            runner.check_ranking(config)
        runner.check(config, with_room=not {"rank", "unlearn"}.isdisjoint(stages))
    if recipe.finetune.enabled and not {"finetune", "retrain"}.isdisjoint(stages):
        require_room(job.loader, "training")
    if recipe.audit.enabled and "audit" in stages:
        require_room(job.loader, "an audit")
    return configs, {
        "data": runner.digests,
        "weights": {name: loader.identity for name, loader in loaders.items()},
        "batch_tokens": recipe.model.batch_tokens or BATCH_TOKENS[distributed.device().type],
    }


def is_audited(recipe: Recipe, method: str, seed: int) -> bool:
    return method in (recipe.audit.methods or [method]) and seed in (recipe.audit.seeds or [seed])
