"""The start that `rank`, `unlearn` and `run` share: checking the methods, and their runner."""

from collections.abc import Sequence

from llm_unlearn.commands.job import Job
from llm_unlearn.errors import first_few
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.runtime.progress import log
from llm_unlearn.unlearning.config import MethodConfig
from llm_unlearn.unlearning.methods import configure
from llm_unlearn.unlearning.runner import MethodRunner
from llm_unlearn.unlearning.unused_settings import require_effect


def checked_configs(job: Job, methods: Sequence[str]) -> list[MethodConfig]:
    """Configure the methods, refuse settings without effect, and warn of revealing retain rows."""
    section, stated = job.recipe.unlearn, job.stated
    configs = [configure(method, section) for method in methods]
    require_effect(stated.in_overrides, methods, section)
    # A file's settings may be meant for its own methods, or for one that --method will choose.
    common = [key for key in stated.in_file if not key.startswith("unlearn.per_method.")]
    require_effect(common, list(dict.fromkeys([*methods, *stated.file_methods])), section)
    for method, config in zip(methods, configs, strict=True):
        prefix = f"unlearn.per_method.{config.method}."
        require_effect([key for key in stated.in_file if key.startswith(prefix)], [method], section)
    job.require_known_past()
    _warn_of_revealing_rows(job)
    return configs


def runner_for(job: Job, loader: ModelLoader, has_base: bool | None = None) -> MethodRunner:
    """The runner of the job's request on `loader`'s model.

    Args:
        has_base: Whether the model will have an adapter, if it is yet to be fine-tuned.
    """
    recipe = job.recipe
    has_teacher = recipe.unlearn.reference or has_base or loader.source.adapter
    # The audit's holdout rows are the last resort for the goal: they make its check circular.
    holdout = recipe.unlearn.holdout or (None if has_teacher else recipe.audit.holdout)
    return MethodRunner(loader, job.request, job.store, job.holdout(holdout))


def _warn_of_revealing_rows(job: Job) -> None:
    request = job.request
    if found := request.near_duplicates:
        log.warning(
            "WARNING: %d retain rows nearly repeat a row to forget, and would teach it back. "
            "Forget them too, or leave them out. As (retain id, forget id): %s",
            len(found),
            first_few(found, 20),
        )
    if holders := [row.id for row in request.retain if row.id in request.secret_holders]:
        log.warning(
            "WARNING: %d retain rows hold a name or number from a row to forget. They are not "
            "printed or protected. Their ids: %s",
            len(holders),
            first_few(holders, 20),
        )
