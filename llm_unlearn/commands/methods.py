"""The start that `rank`, `unlearn` and `run` share: checking the methods, and their runner."""

from collections.abc import Sequence

from llm_unlearn.commands.job import Job
from llm_unlearn.errors import InputError, first_few
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.recipe.settings import Recipe
from llm_unlearn.runtime.progress import log
from llm_unlearn.unlearning.config import MethodConfig
from llm_unlearn.unlearning.methods import configure
from llm_unlearn.unlearning.retrain import TRAINING_KEYS, Origin, recorded_origin
from llm_unlearn.unlearning.runner import MethodRunner
from llm_unlearn.unlearning.unused_settings import require_effect

FALLBACK = "gentle"
ONLY_SUPPRESSED = (
    f"Without an adapter or --base, nothing can be subtracted, so {FALLBACK} runs instead of "
    "erase. The rows are only suppressed, and a little fine-tuning can bring them back."
)


def checked_configs(
    job: Job, methods: Sequence[str], finetunes: bool = False
) -> list[MethodConfig]:
    """Configure the methods, refuse settings without effect, and warn of revealing retain rows.

    Args:
        finetunes: Whether the job's model is yet to get its adapter, as in `run`.
    """
    model = job.recipe.model
    if model.base and (model.adapter or finetunes):
        raise InputError("--base is for a checkpoint without an adapter. Leave one of them out.")
    if model.base and job.loader.is_quantized:
        raise InputError(
            "Quantisation hides a checkpoint's difference from its base. With --base, give the "
            "checkpoint unquantised."
        )
    if model.base and model.shard and job.recipe.lora.enabled:
        raise InputError("With --base, only all weights can be sharded. Set lora.enabled=false.")
    section, stated = job.recipe.unlearn, job.stated
    methods = _with_fallback(methods, has_base(job.recipe, finetunes))
    configs = [configure(method, section, job.loader.trains_all) for method in methods]
    require_effect(stated.in_overrides, methods, section)
    # A file's settings may be meant for its own methods, or for one that --method will choose.
    common = [key for key in stated.in_file if not key.startswith("unlearn.per_method.")]
    require_effect(common, list(dict.fromkeys([*methods, *stated.file_methods])), section)
    for method, config in zip(methods, configs, strict=True):
        prefix = f"unlearn.per_method.{config.method}."
        require_effect([key for key in stated.in_file if key.startswith(prefix)], [method], section)
    if any("training" in config.reads for config in configs):
        _require_retrainable(job, _origin(job, finetunes))
    job.require_known_past()
    _warn_of_revealing_rows(job)
    return configs


def runner_for(job: Job, loader: ModelLoader, finetunes: bool = False) -> MethodRunner:
    """The runner of the job's request on `loader`'s model."""
    recipe = job.recipe
    has_teacher = recipe.unlearn.reference or has_base(recipe, finetunes) or loader.has_base
    # The audit's holdout rows are the last resort for the goal: they make its check circular.
    holdout = job.holdout(recipe.unlearn.holdout or (None if has_teacher else recipe.audit.holdout))
    return MethodRunner(loader, job.request, job.store, holdout, _origin(job, finetunes))


def has_base(recipe: Recipe, finetunes: bool) -> bool:
    """Whether the model from before the fine-tuning is known."""
    return bool(finetunes or recipe.model.adapter or recipe.model.base)


def method_that_runs(method: str, has_adapter: bool) -> str:
    """`erase` subtracts what the fine-tuning added, which a lone checkpoint does not show."""
    return FALLBACK if method == "erase" and not has_adapter else method


def _with_fallback(methods: Sequence[str], has_adapter: bool) -> Sequence[str]:
    if has_adapter or "erase" not in methods:
        return methods
    if FALLBACK in methods:
        raise InputError("erase needs an adapter or a base. Set model.base, or leave erase out.")
    log.warning("WARNING: %s", ONLY_SUPPRESSED)
    return [method_that_runs(method, has_adapter) for method in methods]


def _origin(job: Job, finetunes: bool) -> Origin:
    """How the adapter is trained. Settings that are stated win over those on record."""
    settings = job.recipe.finetune.training()
    if finetunes:  # an adapter that is trained further knows more than these rows
        return Origin() if job.loader.source.adapter else Origin(settings, job.request.size)
    loader = job.split_loader if job.loader.trains_all else job.loader
    stated, recorded = job.stated.in_file | job.stated.in_overrides, recorded_origin(loader)
    own = {key: value for key, value in settings.items() if f"finetune.{key}" in stated}
    known = (recorded.settings or {}) | own
    is_complete = loader.has_base and known.keys() >= {*TRAINING_KEYS}
    return Origin(known if is_complete else None, recorded.rows)


def _require_retrainable(job: Job, origin: Origin) -> None:
    given = job.request.size
    if not origin.settings:
        raise InputError(
            "retrain needs an adapter and the settings that it was trained with. Set "
            "finetune.epochs, finetune.lr and finetune.batch_size, or use --method erase."
        )
    if origin.rows is None:
        log.warning("WARNING: retrain keeps only what the given retain rows teach.")
    elif given < origin.rows:
        raise InputError(
            f"The adapter has learned at least {origin.rows} rows, and retrain would lose all but "
            f"the {given} given. Give every row to keep, or use --method erase."
        )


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
            "WARNING: %d retain rows hold a name or number from a row to forget. Only the rest "
            "of them is kept, and they are not printed or protected. Their ids: %s",
            len(holders),
            first_few(holders, 20),
        )
