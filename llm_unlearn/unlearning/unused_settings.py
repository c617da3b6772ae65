"""Refusing an `unlearn` setting that would have no effect, instead of ignoring it."""

from collections.abc import Iterable, Sequence

from llm_unlearn.errors import InputError
from llm_unlearn.recipe.settings import MethodSettings, UnlearnSettings, method_label
from llm_unlearn.unlearning.methods import configure, flat_settings, long_name, method_named

GOAL_SETTINGS = {"reference", "holdout", "forget_rise"}
CHECKED = {*MethodSettings.model_fields, *GOAL_SETTINGS, "stability"}


def require_effect(keys: Iterable[str], methods: Sequence[str], section: UnlearnSettings) -> None:
    """Raise for the first of the dotted `keys` that changes none of the methods."""
    used = {method_label(name): _used_settings(name, section) for name in methods}
    for key in sorted(keys):
        head, _, setting = key.partition(".")
        if head != "unlearn":
            continue
        labels, winners = list(used), []
        if setting.startswith("per_method."):
            _, label, setting = setting.split(".", 2)
            if label not in used:
                raise InputError(f"{key} has no effect, since {label} does not run. Remove it.")
            labels = [label]
        elif setting.partition(".")[0] not in CHECKED:
            continue
        else:
            own = {x: flat_settings(entry) for x, entry in section.per_method.items()}
            winners = [label for label in labels if long_name(setting) in own.get(label, ())]
        readers = [label for label in labels if long_name(setting) in used[label]]
        if not readers:
            known = ", ".join(sorted(set().union(*(used[label] for label in labels))))
            raise InputError(
                f"{key} has no effect on {' or '.join(labels)}. Remove it, or choose another "
                f"--method. These settings do: {known or 'none'}."
            )
        if set(readers) <= set(winners):
            winner = f"unlearn.per_method.{readers[0]}.{setting}"
            raise InputError(f"{key} has no effect, since {winner} wins. Set that instead.")


def _used_settings(name: str, section: UnlearnSettings) -> set[str]:
    config = configure(name, section)
    used = method_named(name).settings(config) | {f"loss_args.{x}" for x in config.loss_args}
    used |= {"stability"} if name == "graddiff" else set()
    goals = GOAL_SETTINGS - {"forget_rise"} if "base" in config.reads else GOAL_SETTINGS
    return used | (goals if "goal" in config.reads else set())
