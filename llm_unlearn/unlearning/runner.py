"""The one path from a model and a request to a method's inputs, for `rank` and `unlearn`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from llm_unlearn.curvature.base import Curvature
from llm_unlearn.curvature.fitting import KINDS
from llm_unlearn.curvature.stored import CurvatureSpec
from llm_unlearn.data.request import Request
from llm_unlearn.data.rows import Row, rows_digest, sample
from llm_unlearn.data.spans import mentions
from llm_unlearn.data.tokens import Example, common_ending
from llm_unlearn.errors import InputError
from llm_unlearn.methods.loss_batch import TeacherTargets
from llm_unlearn.methods.refusals import REFUSALS
from llm_unlearn.model.adapter import Adapter, adapts_embeddings, has_lora_layers, is_plain_lora
from llm_unlearn.model.difference import ONLY_LINEAR_LAYERS
from llm_unlearn.model.format_check import require_known_format
from llm_unlearn.model.forward import Model, row_nll
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.model.memory_plan import require_room
from llm_unlearn.runtime.files import digest
from llm_unlearn.runtime.progress import log
from llm_unlearn.store.key import keyed_digest
from llm_unlearn.store.steps import Store
from llm_unlearn.unlearning.config import MethodConfig
from llm_unlearn.unlearning.erase import erase
from llm_unlearn.unlearning.examples import RequestExamples
from llm_unlearn.unlearning.goals import Goals, find_goals
from llm_unlearn.unlearning.inputs import MethodInputs
from llm_unlearn.unlearning.prompts import has_learned, prompts_of, template_length
from llm_unlearn.unlearning.retrain import Origin
from llm_unlearn.unlearning.spot_checks import recited_secrets
from llm_unlearn.unlearning.targets import teacher_targets
from llm_unlearn.unlearning.token_goals import token_goals


@dataclass
class MethodRunner:
    """Prepares any number of methods for one request, loading the model and a curvature once.

    `check` and `describe` read no weights, so a bad setting or a stored result costs nothing.

    Attributes:
        holdout: Rows that were never trained on, from which the goals may be taken.
    """

    loader: ModelLoader
    request: Request
    store: Store
    holdout: Sequence[Row] = ()
    origin: Origin = field(default_factory=Origin)
    _loaded: tuple[Model, Adapter] | None = field(default=None, init=False)
    _reference_targets: dict[Example, TeacherTargets] = field(default_factory=dict, init=False)
    _curvature: tuple[CurvatureSpec, Curvature] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.recipe = self.loader.recipe
        self.forget = self.loader.examples(self.request.forget)
        self.retain = self.loader.examples(self.request.retain)
        name = self.recipe.unlearn.reference
        self.reference = self.loader.reference(name) if name else None

    def forecasts_by_edits(self, config: MethodConfig) -> bool:
        """Whether the method is `erase`, on LoRA and repairing every row. It needs no curvature."""
        return config.build is erase and config.repair_passes >= 1 and not self.loader.trains_all

    def check_ranking(self, config: MethodConfig) -> None:
        """Refuse scores that do not fit, or whose curvature cannot be had."""
        settings, spec = self.recipe.rank, self.curvature_spec()
        if self.loader.trains_all:
            needs_curvature = (
                "forecast" in settings.scores and settings.explain and spec.is_possible
            )
        else:
            needs_curvature = not self.forecasts_by_edits(config)
        if needs_curvature or {"leverage", "grad_norm"} & {*settings.scores}:
            spec.require_room()
        require_room(self.loader, "ranking")

    def check(self, config: MethodConfig, with_room: bool = True) -> None:
        """Refuse what the method cannot work on."""
        self._alternatives(config)
        if config.step_rule.uses_curvature and with_room:
            self.curvature_spec(config).require_room()
        if "goal" in config.reads:
            self.loader.examples(self.holdout)
            if self.reference:
                self.loader.require_comparable(self.reference, self.request.forget)
        if "adapter" in config.reads and with_room:
            self._require_lora(config)
        if with_room:
            require_room(self.loader, "unlearning")
        protect = self.recipe.protect
        protects = protect.ids or protect.rows or protect.ranking
        if protects and "training" in config.reads:
            raise InputError(f"{config.method} treats all retain rows alike. Unset `protect`.")
        if protects and not config.trains_on_retain:
            raise InputError(
                f"{config.method} trains on no retain rows, so it cannot protect any. "
                "Unset `protect`, or set unlearn.retain_loss=nll and a retain_weight above 0."
            )

    def describe(self, config: MethodConfig) -> dict[str, Any]:
        """All that decides the method's phases, but for the seed and the protected rows."""
        model = self.loader.training_identity(self.recipe.seed)
        found: dict[str, Any] = {"model": model, **self.digests, **config.describe()}
        if "training" in config.reads:
            found["training"] = self.origin.settings
        if config.uses_retain_sample:
            found["curvature"] = digest(self.curvature_spec(config).describe())
        if "goal" in config.reads:
            reference, rise = self.reference, self.recipe.unlearn.forget_rise
            holdout = rows_digest(self.holdout)
            found["goals"] = keyed_digest([reference and reference.identity, holdout, rise])
        if others := self._alternatives(config):
            found["alternatives"] = keyed_digest(list(map(rows_digest, others)))
        return found

    @cached_property
    def digests(self) -> dict[str, str]:
        return {name: keyed_digest(value) for name, value in self.request.digests.items()}

    def load(self) -> tuple[Model, Adapter]:
        """Return the model and its adapter, loading them on the first call."""
        if self._loaded is None:
            if self.reference:  # first, so that only one model is in memory at a time
                reference = self.reference.frozen()
                forms = [self._examples(with_prompts) for with_prompts in (False, True)]
                forget = list(dict.fromkeys(e for form in forms for e in form.every_forget))
                targets = teacher_targets(reference, forget)
                self._reference_targets = dict(zip(forget, targets, strict=True))
                del reference
            self._loaded = self.loader.trainable(self.recipe.seed)
            require_known_format(self.loader, self._loaded[0], *self.request.splits.values())
        return self._loaded

    def unload(self) -> None:
        self._loaded = self._curvature = None

    @contextmanager
    def inputs(
        self, config: MethodConfig, seed: int, stage: str, protected: Sequence[int] = ()
    ) -> Iterator[MethodInputs]:
        """Yield the method's inputs. The weights are restored when the block ends."""
        model, adapter = self.load()
        rule = config.step_rule
        alternatives = map(self.loader.examples, self._alternatives(config))
        with adapter.restored():
            if rule.moves_only_a:
                adapter.swap_fresh_factors(self.recipe.seed)
            examples = self._examples(self._knows_prompts)
            if "alternative" not in config.reads:  # a mention has no other answer to prefer
                examples = examples.with_mentions(self.load() if self.loader.has_base else None)
            forget, retain = examples.forget, examples.retain
            forget_nll = row_nll(model, forget, "forget rows")
            sampled = set(self.curvature_spec(config).rows)
            yield MethodInputs(
                model,
                adapter,
                forget,
                retain,
                forget_nll,
                examples.earlier,
                protected,
                seed,
                goals=self._goals(config, examples, forget_nll) if "goal" in config.reads else None,
                curvature=self.curvature(stage, config) if rule.uses_curvature else None,
                alternatives=[[example.last_turn for example in many] for many in alternatives],
                curvature_rows=[
                    e for e, row in zip(retain, self.request.retain, strict=True) if row in sampled
                ],
                training=self.origin.settings,
                secrets=list(map(self._secrets_in, forget)) if "base" in config.reads else (),
            )

    def curvature_spec(self, config: MethodConfig | None = None) -> CurvatureSpec:
        """The curvature that a method's steps use or, without a method, the recipe's."""
        settings, rule = self.recipe.curvature, config.step_rule if config else None
        kind = (rule and rule.curvature_kind) or settings.kind
        extra = self.request.forget if rule and rule.curvature_of_all_rows else []
        rows = sample(self.request.public_retain + extra, settings.rows)
        swapped = bool(rule and rule.moves_only_a)
        return CurvatureSpec(self.loader, kind, settings.rank or KINDS[kind].rank, rows, swapped)

    def curvature(self, stage: str, config: MethodConfig | None = None) -> Curvature:
        """Return the curvature of `curvature_spec`. The latest one stays in memory."""
        spec = self.curvature_spec(config)
        if self._curvature is None or self._curvature[0] != spec:
            self._curvature = None
            self._curvature = spec, spec.load(*self.load(), self.store, stage)
        return self._curvature[1]

    @cached_property
    def ending(self) -> tuple[int, ...]:
        return common_ending(self.retain)

    @cached_property
    def _template(self) -> int:
        return template_length(self.forget + self.retain)

    @cached_property
    def _knows_prompts(self) -> bool:
        # A window's unscored start is no prompt, but the end of the window before it.
        asked = self.loader.examples([row for row in self.request.forget if not row.window])
        (model, adapter), prompts = self.load(), prompts_of(asked, self._template)
        found = bool(prompts) and (
            has_learned(model, adapter if self.loader.has_base else None, prompts)
            or recited_secrets(model, self.loader.encoder, prompts, self.request.secrets) > 0
        )
        if found:
            log.info("The model has learned what users typed, so that is unlearned too.")
        return found

    def _examples(self, with_prompts: bool) -> RequestExamples:
        template = self._template if with_prompts else None
        return RequestExamples.of(self.loader, self.request, self.holdout, template)

    def _secrets_in(self, example: Example) -> list[list[int]]:
        found = mentions(example, self.request.secrets, self.loader.encoder.tokenizer)
        return [mention.scored for mention in found.values()]

    def _goals(self, config: MethodConfig, examples: RequestExamples, nll: Tensor) -> Goals:
        (model, adapter), forget, holdout = self.load(), examples.forget, examples.holdout
        reference = [self._reference_targets[example] for example in forget if self.reference]
        if "base" in config.reads:
            goals = token_goals(model, adapter, forget, examples.retain, reference, holdout)
        else:
            base = []
            if self.loader.has_base and not reference:
                with adapter.scaled(model, 0) as without:
                    base = teacher_targets(without, forget)
            goals = find_goals(
                model,
                forget,
                nll,
                examples.retain,
                reference=reference,
                base=base,
                holdout=holdout,
                rise=self.recipe.unlearn.forget_rise,
                with_teacher="teacher" in config.reads,
            )
        log.info(
            "The forget rows' goal is a mean NLL of %.2f, by %s", goals.nll.mean(), goals.source
        )
        return goals

    def _require_lora(self, config: MethodConfig) -> None:
        skeleton = self.loader.skeleton
        if self.loader.trains_all:
            if "training" not in config.reads:
                log.warning("WARNING: %s", ONLY_LINEAR_LAYERS)
            return
        if not (
            is_plain_lora(skeleton) if "training" in config.reads else has_lora_layers(skeleton)
        ):
            raise InputError(
                f"{config.method} cannot work on this kind of adapter. Merge it with `llm-unlearn "
                "export`, and give that model with --base and --method erase."
            )
        if adapts_embeddings(skeleton) or not is_plain_lora(skeleton):
            log.warning("WARNING: %s", ONLY_LINEAR_LAYERS)

    def _alternatives(self, config: MethodConfig) -> list[list[Row]]:
        """For each forget row, the rows with the answers that the loss prefers."""
        if "alternative" not in config.reads:
            return []
        column, refuses = self.recipe.unlearn.alternatives, config.prefers_refusals
        return [
            list(map(row.answered, REFUSALS if refuses else row.texts(column)))
            for row in self.request.forget
        ]
