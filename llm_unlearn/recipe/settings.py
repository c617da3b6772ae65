"""Every recipe key, with its type, default and meaning."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

MethodName = Literal["graddiff", "npo", "simnpo"]
ScoreName = Literal["forecast", "pilot", "leverage", "grad_norm", "loss"]


def _distinct(values: list) -> list:
    if len(set(values)) < len(values):
        raise ValueError("list each value once")
    return values


Distinct = AfterValidator(_distinct)


class Location:
    """Marks a key that may hold a path, which a recipe file gives relative to itself."""


def _expanded(path: str | None) -> str | None:
    """A shell leaves the ~ in `key=~/folder` alone."""
    return str(Path(path).expanduser()) if path and path.startswith("~/") else path


Place = Annotated[str | None, Location, AfterValidator(_expanded)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class ModelSettings(Section):
    name: Place = None
    """The causal language model: a folder or a hub name."""
    adapter: Place = None
    """A PEFT adapter for it."""
    tokenizer: Place = None
    """Where the tokenizer is, if not with the adapter or the model."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the base weights; `auto` is bfloat16 where the hardware has it. Adapters are float32."""
    batch_tokens: PositiveInt | None = None
    """Tokens in a micro-batch; 1,280 on a CPU and 4,096 on a GPU. Changes only speed and memory."""
    gradient_checkpointing: bool | None = None
    """Recompute activations to save memory; on above 2 billion parameters."""


class DataSettings(Section):
    source: Place = None
    """A folder or hub data set with named splits, laid out like `locuslab/TOFU`."""
    forget: Place = None
    """The rows to forget: a file, or a split of `source`."""
    retain: Place = None
    """The rows to keep; for TOFU's forget01, 05 and 10, their complement."""
    system_prompt: str | None = None
    """Given to the chat template. Unset, the template does what it does by itself."""
    max_length: PositiveInt = 4096
    """Most tokens in a row. A longer row is refused, never cut."""
    show_forget_text: bool = False
    """Put the forget rows' text in rankings and reports, where otherwise only their ids appear."""


class LoraSettings(Section):
    rank: PositiveInt = 16
    """Of a fresh adapter."""
    alpha: PositiveFloat = 32
    """The adapter's output is scaled by alpha / rank."""
    targets: str | list[str] = "all-linear"
    """The layers to adapt, such as `[q_proj, v_proj]`."""


class FinetuneSettings(Section):
    enabled: bool = True
    """In `run`. If false, `model` is already trained on the data."""
    epochs: PositiveInt = 5
    """Passes over the rows."""
    lr: PositiveFloat = 1.5e-3
    """The first step's learning rate, which falls linearly to zero."""
    batch_size: PositiveInt = 8
    """Rows a step, over all processes."""


class RetrainSettings(Section):
    seeds: Annotated[list[NonNegativeInt], Distinct] | None = None
    """One retrained model for each; `[seed]` if unset. The first is the reference."""
    model: Place = None
    """A model already trained without the forget rows, to use instead."""


class MethodSettings(Section):
    """What one method does differently from the `unlearn` section."""

    epochs: PositiveInt | None = None
    lr: PositiveFloat | None = None
    batch_size: PositiveInt | None = None
    forget_weight: NonNegativeFloat | None = None
    beta: PositiveFloat | None = None
    delta: float | None = None


class UnlearnSettings(Section):
    method: MethodName = "npo"
    """What `--method` sets."""
    epochs: PositiveInt = 6
    """Passes over the forget rows."""
    lr: PositiveFloat = 2e-4
    """The constant learning rate."""
    batch_size: PositiveInt = 8
    """Forget rows a step, over all processes; as many retain rows join them."""
    forget_weight: NonNegativeFloat = 1.0
    """Of the forget loss, against the retain loss's 1."""
    beta: PositiveFloat | None = None
    """0.1 for NPO and 2.5 for SimNPO."""
    delta: float | None = None
    """SimNPO's margin, in nats a token: 1.5."""
    per_method: dict[MethodName, MethodSettings] = {}
    """The keys above for one method, as in `unlearn.per_method.npo.lr`. These win."""


class OutcomeSettings(Section):
    min_forget_shift: float = 0.2
    """A run forgot nothing if the forget rows' mean NLL rose by less."""
    max_retain_shift: float = 2.0
    """A run collapsed if the retain rows' mean NLL rose by more."""
    strict: bool = False
    """Exit with status 3 after a bad outcome or a failed audit. What `--strict` sets."""


class CurvatureSettings(Section):
    kind: Literal["kfac", "lowrank"] = "kfac"
    """Kronecker factors a layer, or the leading eigenpairs of the whole Fisher matrix."""
    damping: PositiveFloat = 0.1
    """For `leverage`, as a multiple of each block's mean eigenvalue."""
    rank: PositiveInt | None = None
    """Eigenpairs kept a factor: 256 for `kfac`, 32 for `lowrank`."""
    rows: PositiveInt = 64
    """Retain rows to estimate it from."""
    dir: Place = None
    """Where it is stored, with the rows' NLLs; `store` in a run folder or beside the ranking."""


class RankSettings(Section):
    scores: Annotated[list[ScoreName], Distinct, Field(min_length=1)] = ["forecast", "loss"]
    """The scores to compute. The first is `risk`."""
    explain: NonNegativeInt = 10
    """For this many of the most at-risk retain rows, name the forget rows most responsible."""
    blame: PositiveInt = 3
    """How many forget rows to name for each."""


class AuditSettings(Section):
    enabled: bool = False
    """Whether `run` audits the original and each unlearned model."""
    forget: Place = None
    """The forget rows with paraphrased and perturbed columns, if `data.forget` lacks them."""
    retain: Place = None
    """Retain rows to use instead of `data.retain`."""
    retain_rows: PositiveInt = 400
    """Most retain rows to audit."""
    holdout: Place = None
    """Rows like the forget rows that were never trained on, for membership inference."""
    real_authors: Place = None
    """TOFU's questions about real authors, for the model's utility."""
    world_facts: Place = None
    """TOFU's questions about the world, for the same."""
    retain_log: Place = None
    """A retrained model's published log, to stand in for that model."""
    write_tofu_eval: bool = False
    """Write `TOFU_EVAL.json`. It, and the store, then hold the forget rows' text."""
    max_new_tokens: PositiveInt = 200
    """Of a generated answer."""
    relearning_epochs: PositiveInt = 4
    """Of the fine-tuning on half of the forget rows, at four steps each."""
    relearning_lr: PositiveFloat = 5e-4
    """Its first learning rate."""


class ToleranceSettings(Section):
    forgotten: float = 0.2
    """The share by which forget NLL may be below that of unseen rows."""
    near_retrained: float = 1.5
    """KL from the retrained model, as a multiple of another retraining's."""
    retain_spared: float = 0.1
    """The nats by which retain NLL may exceed the retrained model's."""
    not_recoverable: float = 0.2
    """The share by which an attack's NLL may be below the same on the retrained model."""


class Recipe(Section):
    seed: NonNegativeInt = 0
    """Of fresh adapters and the order of rows."""
    methods: Annotated[list[MethodName], Distinct] | None = None
    """The methods that `run` compares; `[unlearn.method]` if unset."""
    seeds: Annotated[list[NonNegativeInt], Distinct] | None = None
    """`run` unlearns once with each; `[seed]` if unset."""
    checkpoint_seconds: NonNegativeFloat = 300
    """Time between training checkpoints."""
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    lora: LoraSettings = LoraSettings()
    finetune: FinetuneSettings = FinetuneSettings()
    retrain: RetrainSettings = RetrainSettings()
    curvature: CurvatureSettings = CurvatureSettings()
    rank: RankSettings = RankSettings()
    unlearn: UnlearnSettings = UnlearnSettings()
    outcome: OutcomeSettings = OutcomeSettings()
    audit: AuditSettings = AuditSettings()
    tolerance: ToleranceSettings = ToleranceSettings()

    @property
    def run_methods(self) -> list[MethodName]:
        return self.methods or [self.unlearn.method]

    @property
    def run_seeds(self) -> list[int]:
        return self.seeds or [self.seed]

    @property
    def trials(self) -> list[tuple[MethodName, int]]:
        """Each method with each seed."""
        return [(method, seed) for method in self.run_methods for seed in self.run_seeds]
