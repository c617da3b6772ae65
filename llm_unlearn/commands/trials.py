"""`trials`: the unlearnings of a run, and which of a sweep's keys make a difference to each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from llm_unlearn.commands.methods import has_base, method_that_runs
from llm_unlearn.errors import InputError
from llm_unlearn.recipe.reading import Stated
from llm_unlearn.recipe.settings import Recipe
from llm_unlearn.recipe.sweep import Settings, combinations
from llm_unlearn.unlearning.methods import configure
from llm_unlearn.unlearning.unused_settings import require_effect

# The starts of the keys that a step does not read. Combinations that differ only in those share it.
AFTER_UNLEARNING = ("rank.", "retrain.", "audit.", "tolerance.")
AFTER_TRAINING = (*AFTER_UNLEARNING, "unlearn.", "protect.", "outcome.", "curvature.")
NOT_IN_AN_AUDIT = ("rank.", "unlearn.", "protect.", "curvature.kind", "curvature.damping")
# The starts of those that change no result.
IDLE = ("monitor.", "checkpoint_seconds", "trackers", "outcome.strict", "curvature.dir")


@dataclass(frozen=True)
class Trial:
    """One method with one seed, in one combination.

    Attributes:
        settings: The swept keys that change any of its results. They name its lines and its audit.
        unlearning: Those of them that change its model. They name its folder under `unlearned`.
    """

    method: str
    seed: int
    settings: Settings
    unlearning: Settings


@dataclass(frozen=True)
class Combination:
    """One value for each swept key, and the trials that no earlier combination has covered."""

    settings: Settings
    recipe: Recipe
    stated: Stated
    trials: list[Trial]

    def without(self, starts: tuple[str, ...]) -> Settings:
        return self.settings.only(key for key in self.settings.swept if not key.startswith(starts))


def plan(recipe: Recipe, stated: Stated) -> list[Combination]:
    """The combinations that a run works through. Without a sweep there is one."""
    recipes, found, covered = combinations(recipe), [], set[Trial]()
    given = stated.in_file | stated.in_overrides if recipe.sweep else frozenset()
    effective = {}
    for settings, own in recipes.items():
        with naming(settings):
            keys = given.union(recipe.sweep)
            effective[settings] = {m: _effective(keys, m, own) for m in own.run_methods}
    useful = {key for by_method in effective.values() for x in by_method.values() for key in x}
    for key in sorted(recipe.sweep.keys() - useful):
        _refuse_idle_key(key, next(iter(recipes.values())))

    for settings, own in recipes.items():
        trials = []
        for method, seed in own.trials:
            kept = settings.only(effective[settings][method])
            reaching = (key for key in kept.swept if _changes_the_model(key, method, own))
            trials.append(Trial(method, seed, kept, kept.only(reaching)))
        # A setting that is meant for another combination is no mistake in this one.
        idle = useful.difference(*effective[settings].values())
        in_overrides = stated.in_overrides.union(recipe.sweep) - idle
        here = replace(stated, in_file=stated.in_file - idle, in_overrides=in_overrides)
        if new := [trial for trial in trials if trial not in covered]:
            found.append(Combination(settings, own, here, new))
        covered.update(trials)
    return found


def all_trials(planned: Sequence[Combination]) -> list[Trial]:
    """In the order that `--trial` counts."""
    return [trial for combination in planned for trial in combination.trials]


@contextmanager
def naming(settings: Settings) -> Iterator[None]:
    """Have a refusal say which combination it is about."""
    try:
        yield
    except InputError as error:
        if not settings.pairs:
            raise
        raise InputError(f"With {settings}: {error}") from None


def _effective(keys: frozenset[str], method: str, recipe: Recipe) -> set[str]:
    """Those of the keys that change any result of a method."""
    return {key for key in keys if _has_effect(key, _as_run(method, recipe), recipe)}


def _has_effect(key: str, method: str, recipe: Recipe) -> bool:
    config = configure(method, recipe.unlearn)
    if key.startswith(IDLE):
        return False
    if key in ("audit.task_limit", "audit.task_folder") and not recipe.audit.tasks:
        return False
    if key == "retrain.seeds":
        return recipe.finetune.enabled
    if key == "unlearn.alternatives":
        return "alternative" in config.reads and not config.prefers_refusals
    if key.startswith("finetune.") and key != "finetune.enabled":
        return recipe.finetune.enabled or "training" in config.reads
    if key.startswith(("audit.", "tolerance.")) and key != "audit.enabled":
        return recipe.audit.enabled or _changes_the_model(key, method, recipe)
    try:
        require_effect([key], [method], recipe.unlearn)
    except InputError:
        return False
    return True


def _changes_the_model(key: str, method: str, recipe: Recipe) -> bool:
    """Whether a key changes the unlearning itself, and not only its forecast or its audit."""
    if key.startswith("curvature."):
        uses_curvature = configure(_as_run(method, recipe), recipe.unlearn).uses_retain_sample
        is_read = uses_curvature or recipe.protect.rows > 0 or recipe.unlearn.stability
        return is_read and key != "curvature.damping"
    if key == "audit.holdout":  # the last resort for the rows' goal
        return not _has_base(recipe)
    return not key.startswith(AFTER_UNLEARNING)


def _as_run(method: str, recipe: Recipe) -> str:
    return method_that_runs(method, _has_base(recipe))


def _has_base(recipe: Recipe) -> bool:
    return has_base(recipe, recipe.finetune.enabled)


def _refuse_idle_key(key: str, recipe: Recipe) -> None:
    require_effect([key], [_as_run(name, recipe) for name in recipe.run_methods], recipe.unlearn)
    raise InputError(
        f"{key} has no effect on this run, so all of its values would give one result. "
        "Take it out of the sweep, or turn on the stage or method that reads it."
    )
