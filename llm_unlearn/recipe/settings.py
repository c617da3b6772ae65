"""Every recipe key, with its type, default and meaning."""

from numbers import Integral
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

MethodName = Literal[
    "gentle", "gradascent", "graddiff", "graddiff_kl", "npo", "simnpo", "dpo", "altpo", "wga",
    "satimp", "undial", "ceu", "rmu", "pdu", "projgd", "newton", "woodbury",
]  # fmt: skip
ScoreName = Literal["forecast", "pilot", "leverage", "grad_norm", "loss"]


def _distinct(values: list) -> list:
    if len(set(values)) < len(values):
        raise ValueError("list each value once")
    return values


Distinct = AfterValidator(_distinct)


class Location:
    """Marks a key that may hold a path, which a recipe file gives relative to itself."""


def expanded(path: str) -> str:
    """A shell leaves the ~ in `key=~/folder` alone."""
    return str(Path(path).expanduser()) if path.startswith("~/") else path


Place = Annotated[str | None, Location, AfterValidator(lambda path: path and expanded(path))]


def _as_text(value: object) -> object:
    return str(value) if isinstance(value, Integral) and not isinstance(value, bool) else value


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple | set) else [value]


Key = Annotated[str, BeforeValidator(_as_text), AfterValidator(str.strip)]
Keys = Annotated[list[Key], BeforeValidator(_as_list)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        validate_default=True,  # or 32 and 32.0 would give different fingerprints
    )


class ModelSettings(Section):
    name: Place = None
    """The causal language model: a folder or a hub name."""
    adapter: Place = None
    """A PEFT adapter for it."""
    tokenizer: Place = None
    """Where the tokenizer is, if not with the adapter or the model."""
    trust_remote_code: bool = False
    """Run the code that comes with a model, if it needs any."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the base weights; `auto` is bfloat16 where the hardware has it. Adapters are float32."""
    batch_tokens: PositiveInt | None = None
    """Tokens in a micro-batch; 1,280 on a CPU and 4,096 on a GPU. Changes only speed and memory."""
    gradient_checkpointing: bool | None = None
    """Recompute activations to save memory; on above 2 billion parameters."""


class ColumnSettings(Section):
    question: str | None = None
    """Your name for the column of questions."""
    answer: str | None = None
    """The same for the answers."""
    messages: str | None = None
    """The same for chats."""
    text: str | None = None
    """The same for plain documents."""
    id: str | None = None
    """The same for the rows' ids."""


class DataSettings(Section):
    source: Place = None
    """A folder or hub data set with named splits, laid out like `locuslab/TOFU`."""
    forget: Place = None
    """The rows to forget: a file, or a split of `source`."""
    retain: Place = None
    """The rows to keep; for TOFU's forget01, 05 and 10, their complement."""
    table: Place = None
    """All rows in one file or split, instead of those two. What `--data` sets."""
    forget_ids: Annotated[Place | list[Key], Location] = None
    """The rows of `table` to forget: a list of ids, or a file of them."""
    forget_where: dict[str, Keys] = {}
    """Or those with a value, or one of several, in a column, as in `{customer: c17}`."""
    earlier: Place = None
    """Rows of earlier requests, which must stay forgotten."""
    columns: ColumnSettings = ColumnSettings()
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
    """Each is the method's own default if unset."""

    epochs: PositiveInt | None = None
    """Most passes over the forget rows."""
    lr: PositiveFloat | None = None
    """AdamW's constant learning rate. Natural and Newton steps have none."""
    batch_size: PositiveInt | None = None
    """Forget rows a step, over all processes: 8."""
    forget_weight: NonNegativeFloat | None = None
    """Of the forget loss: 1."""
    retain_weight: NonNegativeFloat | None = None
    """Of the retain loss."""
    retain_loss: Literal["nll", "kl", "drift", "none"] | None = None
    """The retain rows' NLL, KL from the starting model, drift of a layer's output, or nothing."""
    retain_ratio: PositiveInt | None = None
    """Retain rows in a step for each forget row."""
    steps: Literal["plain", "filtered", "projected", "natural", "newton", "woodbury"] | None = None
    """How the curvature shapes each step. Only `gentle` takes natural ones."""
    damping: PositiveFloat | None = None
    """Of that curvature, as a multiple of each block's mean eigenvalue."""
    pace: PositiveFloat | None = None
    """The share of a whole natural or Newton step that is taken."""
    beta: PositiveFloat | None = None
    """The loss's β."""
    beta2: NonNegativeFloat | None = None
    """SatImp's power of 1 − p."""
    delta: float | None = None
    """SimNPO's margin, in nats a token."""
    steering: PositiveFloat | None = None
    """The length of RMU's target."""
    layer: NonNegativeInt | None = None
    """The layer that RMU reads: 7, and at most the last but one."""
    dual_rate: NonNegativeFloat | None = None
    """How fast PDU adjusts the retain weight in the second half of the epochs."""
    dual_target: NonNegativeFloat | None = None
    """The retain loss that it aims at: 0.3."""
    until_forgotten: bool | None = None
    """Leave each row alone once it looks unseen, and stop when nearly all do."""
    forget_tolerance: NonNegativeFloat | None = None
    """The share of their way that the rows may have left at that stop: 0.15."""
    damage_budget: NonNegativeFloat | None = None
    """Stop when the last three retain batches have risen by more nats, with falls as 0."""
    diverged_nll: PositiveFloat | None = None
    """Stop when a forget batch's NLL is higher."""


class UnlearnSettings(MethodSettings):
    method: MethodName = "gentle"
    """What `--method` sets."""
    per_method: dict[MethodName, MethodSettings] = {}
    """The keys above for one method, as in `unlearn.per_method.npo.lr`. These win."""
    reference: Place = None
    """A model or adapter that never saw the forget rows, to say when they look unseen."""
    holdout: Place = None
    """Rows like the forget rows that were never trained on, to say the same."""
    forget_rise: PositiveFloat = 2.0
    """With neither, and no adapter's base to ask, the nats by which each row should rise."""
    alternatives: str = "alternative_answer"
    """The column with the answers that `altpo` prefers."""
    stability: bool = True
    """Before `graddiff`, estimate its largest stable forget weight."""


class ProtectSettings(Section):
    ids: Keys = []
    """Retain rows that must be kept. Protected rows fill half of every retain batch."""
    rows: NonNegativeInt = 0
    """Also protect this many of the rows most at risk; 32 if only `ranking` is set."""
    ranking: Place = None
    """The ranking to take them from; otherwise it is computed."""


class OutcomeSettings(Section):
    min_forget_shift: float = 0.2
    """A run forgot nothing if the forget rows' mean NLL rose by less."""
    max_retain_shift: float = 2.0
    """A run collapsed if the retain rows' mean NLL rose by more."""
    strict: bool = False
    """Exit with status 3 after a bad outcome or a failed audit. What `--strict` sets."""


class CurvatureSettings(Section):
    kind: Literal["kfac", "inputs", "lowrank"] = "kfac"
    """How it is approximated. Natural steps always use `inputs`."""
    damping: PositiveFloat = 0.1
    """For `leverage`, as a multiple of each block's mean eigenvalue."""
    rank: PositiveInt | None = None
    """Eigenpairs kept: 256 for `kfac` (twice that of G), 1,536 for `inputs`, 32 for `lowrank`."""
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
    methods: list[MethodName] | None = None
    """Audit only the unlearnings by these methods."""
    seeds: list[NonNegativeInt] | None = None
    """And only those with these seeds."""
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
    forgotten: float = 0.1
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
    trackers: list[str] = []
    """accelerate's trackers that get the training curves, such as `[tensorboard]`."""
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    lora: LoraSettings = LoraSettings()
    finetune: FinetuneSettings = FinetuneSettings()
    retrain: RetrainSettings = RetrainSettings()
    curvature: CurvatureSettings = CurvatureSettings()
    rank: RankSettings = RankSettings()
    unlearn: UnlearnSettings = UnlearnSettings()
    protect: ProtectSettings = ProtectSettings()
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
