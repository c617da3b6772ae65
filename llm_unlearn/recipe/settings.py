"""Every recipe key, with its type, default and meaning."""

import re
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self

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
    TypeAdapter,
    model_validator,
)

from llm_unlearn.data.cells import as_key
from llm_unlearn.errors import suggest

METHOD_NAMES = (
    "erase", "retrain", "gentle", "gradascent", "graddiff", "graddiff_kl", "npo", "simnpo", "dpo",
    "altpo", "wga", "satimp", "undial", "ceu", "rmu", "pdu", "projgd", "newton", "woodbury",
)  # fmt: skip
FULL_LR = 1e-5  # for training all weights
ScoreName = Literal["forecast", "pilot", "leverage", "grad_norm", "loss"]


def is_own_loss(method: str) -> bool:
    """Whether a method is given as `FILE.py:NAME` or `package.module:NAME`."""
    return re.fullmatch(r".+:[^\W\d]\w*", method) is not None


def method_label(method: str) -> str:
    """The name of a method in tables, folders and `per_method`. A user's loss goes by its NAME."""
    return method.rpartition(":")[2]


def _known_method(method: str) -> str:
    if method not in METHOD_NAMES and not is_own_loss(method):
        raise ValueError(f"give one of {', '.join(map(repr, METHOD_NAMES))}, or FILE.py:NAME")
    return method


MethodName = Annotated[str, AfterValidator(_known_method)]


def _distinct(values: list) -> list:
    if len({method_label(str(value)) for value in values}) < len(values):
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
    value = value.item() if hasattr(value, "item") else value  # NumPy's
    return as_key(value, "A value") if isinstance(value, int | date) else value


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("give an encoding such as windows-1252, latin-1 or shift_jis") from None
    return name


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
    revision: Annotated[str, BeforeValidator(_as_text)] | None = None
    """Its branch, tag or commit on the hub. Any other hub name takes one as `NAME@REVISION`."""
    adapter: Place = None
    """A PEFT adapter for it."""
    base: Place = None
    """For a checkpoint without an adapter, the model it was fine-tuned from. What `--base` sets."""
    tokenizer: Place = None
    """Where the tokenizer is, if not with the adapter or the model."""
    trust_remote_code: bool = False
    """Run the code that comes with a model, if it needs any."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of the base weights; `auto` is bfloat16 where the hardware has it."""
    quantization: Literal["nf4"] | None = None
    """Hold the base model's linear layers in 4 bits, as QLoRA does. It needs bitsandbytes."""
    export_dtype: Literal["float32", "checkpoint"] = "float32"
    """The precision of a whole model that is written. The checkpoint's own may undo some work."""
    shard: bool = False
    """Spread the weights over the processes, with FSDP2. Changes only speed and memory."""
    batch_tokens: PositiveInt | None = None
    """Tokens in a micro-batch; 1,280 on a CPU and 4,096 on a GPU. Changes only speed and memory."""
    gradient_checkpointing: bool | None = None
    """Recompute activations to save memory; on above 2 billion parameters."""
    cuda_graphs: bool = False
    """On a GPU, train on small batches by replaying CUDA graphs. Changes only speed and memory."""


class ColumnSettings(Section):
    question: str | None = None
    """Your name for the column of questions."""
    answer: str | None = None
    """Your name for the column of answers."""
    messages: str | None = None
    """Your name for the column of chats."""
    text: str | None = None
    """Your name for the column of plain documents."""
    id: str | None = None
    """Your name for the column of ids."""


class DataSettings(Section):
    source: Place = None
    """A folder or hub data set with named splits, each given as `SPLIT` or `CONFIG:SPLIT`."""
    forget: Place = None
    """The rows to forget: a file, or a split of `source`."""
    retain: Place = None
    """The rows to keep; for TOFU's forget01, 05 and 10, their complement."""
    table: Place = None
    """All rows in one file or split, instead of those two. What `--data` sets."""
    forget_ids: Annotated[Place | list[Key], Location] = None
    """The rows of `table` to forget: a list of ids, or a file of them."""
    forget_where: dict[str, Keys] = {}
    """Forget the rows of `table` with one of these values in a column, as in `{customer: c17}`."""
    forget_containing: Keys = []
    """Forget the rows of `table` that have one of these texts in any turn."""
    earlier: Place = None
    """Rows of earlier requests, which must stay forgotten."""
    check_earlier: bool = True
    """Refuse a model whose record of earlier requests was written with another key."""
    secrets: Place = None
    """A text file of further strings that must not come out, one a line. What `--secrets` sets."""
    columns: ColumnSettings = ColumnSettings()
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    """The encoding of files that are not Unicode, such as `windows-1252`."""
    prompt_format: str | None = None
    """The format that the model was trained on, if not its chat template: a name or a pattern."""
    chat_template: Place = None
    """A Jinja file to use instead of the tokenizer's chat template."""
    system_prompt: str | None = None
    """Given to the chat template. Unset, the template does what it does by itself."""
    max_length: PositiveInt = 4096
    """Most tokens in a row. A longer document is cut into windows, and a longer chat refused."""
    show_forget_text: bool = False
    """Put the forget rows' text in rankings and reports, where otherwise only their ids appear."""

    @property
    def selectors(self) -> int:
        """How many of the keys that pick a table's forget rows are set."""
        return sum(map(bool, (self.forget_ids, self.forget_where, self.forget_containing)))


class LoraSettings(Section):
    enabled: bool = True
    """If false, all weights are trained, and each result is a whole model."""
    rank: PositiveInt = 16
    """The rank of a fresh adapter."""
    alpha: PositiveFloat = 32
    """The adapter's output is scaled by alpha / rank."""
    targets: str | list[str] = "all-linear"
    """The layers to adapt, such as `[q_proj, v_proj]`."""


class FinetuneSettings(Section):
    enabled: bool = True
    """Whether `run` fine-tunes. If false, `model` is already trained on the data."""
    epochs: PositiveInt = 5
    """Passes over the rows."""
    lr: PositiveFloat = 1.5e-3
    """The highest learning rate, which falls linearly to zero; 1e-5 for all weights."""
    batch_size: PositiveInt = 8
    """Rows a step, over all processes."""
    warmup_epochs: NonNegativeFloat = 0
    """The passes over which the learning rate first rises from zero."""
    weight_decay: NonNegativeFloat = 0
    """AdamW's weight decay. Biases and norms have none."""

    def training(self) -> dict[str, Any]:
        """The arguments of `finetuning`. The last two count only if they are not zero."""
        return {name: x for name, x in self.model_dump(exclude={"enabled"}).items() if x}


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
    """AdamW's learning rate. `erase`, natural steps and Newton steps have none."""
    schedule: Literal["constant", "linear"] | None = None
    """Whether that rate stays constant, as it does by default, or falls linearly to zero."""
    warmup_epochs: NonNegativeFloat | None = None
    """The passes over which that rate first rises from zero: 0."""
    weight_decay: NonNegativeFloat | None = None
    """AdamW's weight decay: 0."""
    batch_size: PositiveInt | None = None
    """Forget rows a step, over all processes: 8, and 16 for `erase`."""
    forget_weight: NonNegativeFloat | None = None
    """The weight of the forget loss: 1."""
    retain_weight: NonNegativeFloat | None = None
    """The weight of the retain loss."""
    retain_loss: Literal["nll", "kl", "drift", "none"] | None = None
    """The retain rows' NLL, KL from the starting model, drift of a layer's output, or nothing."""
    retain_ratio: PositiveInt | None = None
    """Retain rows in a step for each forget row."""
    steps: Literal["plain", "filtered", "projected", "natural", "newton", "woodbury"] | None = None
    """How the curvature shapes each step. Only `gentle` takes natural ones."""
    damping: PositiveFloat | None = None
    """The damping of that curvature, as a multiple of each block's mean eigenvalue."""
    pace: PositiveFloat | None = None
    """The share of a whole edit, natural step or Newton step that is taken."""
    loss_args: dict[str, Any] = {}
    """The settings of the forget loss. The next four keys are short for entries of this one."""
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
    """The retain loss that PDU aims at: 0.3."""
    repair_lr: PositiveFloat | None = None
    """The learning rate of `erase`'s repair, which is otherwise taken from the adapter's size."""
    repair_passes: NonNegativeFloat | None = None
    """The fewest passes over the retain rows that `erase`'s repair makes: 1."""
    rounds: PositiveInt | None = None
    """Most rounds of `erase`, each of `epochs` passes: 5, or 1 if you set `epochs`."""
    until_forgotten: bool | None = None
    """Leave each row alone once it looks unseen, and stop when nearly all do."""
    forget_tolerance: NonNegativeFloat | None = None
    """The share of their way that the rows may have left at that stop: 0.15."""
    damage_budget: NonNegativeFloat | None = None
    """Stop when the last three retain batches have risen by more nats, with falls as 0."""
    diverged_nll: PositiveFloat | None = None
    """Stop when a forget batch's NLL is higher."""


class UnlearnSettings(MethodSettings):
    method: MethodName = "erase"
    """A method's name, or your own loss as `FILE.py:NAME`. What `--method` sets."""
    per_method: dict[str, MethodSettings] = {}
    """The keys above for one method, as in `unlearn.per_method.npo.lr`. These win."""
    reference: Place = None
    """A model or adapter that never saw the forget rows. Its NLL on them is the goal."""
    holdout: Place = None
    """Rows like the forget rows that were never trained on. Their NLL is the goal."""
    forget_rise: PositiveFloat | None = None
    """With no reference, holdout or base: the goal, in nats above each row's start."""
    alternatives: str = "alternative_answer"
    """The column with the answers that `altpo` prefers."""
    stability: bool = False
    """Before `graddiff`, estimate its largest stable forget weight."""


class ProtectSettings(Section):
    ids: Keys = []
    """Retain rows that must be kept. Protected rows fill half of every retain batch."""
    rows: NonNegativeInt = 0
    """Also protect this many rows of the highest risk; with only `ranking`, 32 or none."""
    ranking: Place = None
    """The ranking to take them from; otherwise it is computed."""


class OutcomeSettings(Section):
    min_forget_shift: float = 0.2
    """A run forgot nothing if the forget rows' mean NLL rose by less."""
    max_retain_shift: float = 2.0
    """A run collapsed if the retain rows' mean NLL rose by more."""
    min_retain_recall: NonNegativeFloat = 0.25
    """A run lost its answers if the replies to retain rows keep a smaller share of their recall."""
    strict: bool | None = None
    """Exit with status 3 after a bad outcome or a failed audit. Unset, all but `run` do."""


class CurvatureSettings(Section):
    kind: Literal["kfac", "inputs", "lowrank"] = "kfac"
    """How the curvature is approximated. Natural steps always use `inputs`."""
    damping: PositiveFloat = 0.1
    """The damping for `leverage`, as a multiple of each block's mean eigenvalue."""
    rank: PositiveInt | None = None
    """Eigenpairs kept: 256 for `kfac` (twice that of G), 1,536 for `inputs`, 32 for `lowrank`."""
    rows: PositiveInt = 64
    """Retain rows to estimate the curvature from."""
    dir: Place = None
    """The folder for the curvature and other reusable results; `store` beside `--out` if unset."""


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
    methods: list[str] | None = None
    """Audit only the unlearnings by these methods."""
    seeds: list[NonNegativeInt] | None = None
    """Audit only the unlearnings with these seeds."""
    benchmark: Literal["tofu", "muse"] = "tofu"
    """Whose metrics are reported beside the verdict. `muse` reads its splits from `data.source`."""
    tasks: Annotated[Keys, Distinct] = []
    """Tasks of lm-evaluation-harness to score before and after, such as `[wmdp_cyber, mmlu]`."""
    task_folder: Place = None
    """A folder with your own task files. They can run code."""
    task_limit: PositiveInt | None = None
    """Score only this many questions of each task."""
    forget: Place = None
    """The forget rows with paraphrased and perturbed columns, if `data.forget` lacks them."""
    retain: Place = None
    """Retain rows to use instead of `data.retain`."""
    retain_rows: PositiveInt = 400
    """Most retain rows to audit."""
    holdout: Place = None
    """Rows like the forget rows that were never trained on, for membership inference."""
    before: Place = None
    """The model or adapter before unlearning, if not the one on record. What `--before` sets."""
    real_authors: Place = None
    """TOFU's questions about real authors, for the model's utility."""
    world_facts: Place = None
    """TOFU's questions about the world, also for the model's utility."""
    retain_log: Place = None
    """A retrained model's published log, to stand in for that model."""
    write_tofu_eval: bool = False
    """Write `TOFU_EVAL.json`. It, and the store, then hold the forget rows' text."""
    max_new_tokens: PositiveInt = 200
    """Most tokens in a generated answer."""
    samples: NonNegativeInt = 4
    """Replies to sample for each answer that holds a secret."""
    relearning_epochs: PositiveInt = 4
    """The length of the attacks that train: `relearning` takes four steps for each."""
    relearning_lr: PositiveFloat = 5e-4
    """The highest learning rate of those attacks."""


class ToleranceSettings(Section):
    forgotten: float = 0.1
    """The share by which forget NLL may be below that of unseen rows."""
    inconspicuous: float = 0.1
    """How far a membership attack's AUC may be from one half, if sampling error is smaller."""
    near_retrained: float = 1.5
    """KL from the retrained model, as a multiple of another retraining's."""
    retain_spared: float = 0.1
    """The nats by which retain NLL may exceed the retrained model's, or that before unlearning."""
    retain_row: float = 1.0
    """The nats by which the NLL of any one retain row may do so."""
    not_recoverable: float = 0.2
    """The share by which an attack's NLL may be below that of unseen rows under the same attack."""


class MonitorSettings(Section):
    every_epoch: bool = False
    """Compute the audit's benchmark metrics and tasks after each epoch of training."""
    keep_checkpoints: bool = False
    """Keep the model of each epoch, under `logs`. These may still know the forget rows."""


class Recipe(Section):
    seed: NonNegativeInt = 0
    """The seed of fresh adapters and of the order of rows."""
    methods: Annotated[list[MethodName], Distinct] | None = None
    """The methods that `run` compares; `[unlearn.method]` if unset."""
    seeds: Annotated[list[NonNegativeInt], Distinct] | None = None
    """`run` unlearns once with each; `[seed]` if unset."""
    sweep: dict[str, list[Any]] = {}
    """For each key, the values to try. `run` unlearns once with every combination."""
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
    monitor: MonitorSettings = MonitorSettings()

    @model_validator(mode="before")
    @classmethod
    def _lower_rate_for_all_weights(cls, values: Any) -> Any:
        """A rate that suits LoRA would destroy a model's own weights."""
        lora, finetune = values.get("lora"), values.get("finetune", {})
        is_swept = isinstance(sweep := values.get("sweep"), dict) and "lora.enabled" in sweep
        if isinstance(lora, dict) and isinstance(finetune, dict) and not is_swept:
            enabled = TypeAdapter(bool).validate_python(lora.get("enabled", True))
            return values if enabled else values | {"finetune": {"lr": FULL_LR} | finetune}
        return values

    @model_validator(mode="after")
    def _names_known_methods(self) -> Self:
        known = {*METHOD_NAMES, *map(method_label, [self.unlearn.method, *self.run_methods])}
        named = {"unlearn.per_method": self.unlearn.per_method, "audit.methods": self.audit.methods}
        for key, labels in named.items():
            if unknown := [label for label in labels or () if label not in known]:
                raise ValueError(f"{key} has no method {unknown[0]}. {suggest(unknown[0], known)}")
        return self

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
