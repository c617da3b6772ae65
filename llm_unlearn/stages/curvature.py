"""The retain curvature: checked for size, estimated once, and stored."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from safetensors.torch import load_file, save_file

from llm_unlearn.curvature.base import Curvature
from llm_unlearn.curvature.spectrum import Spectrum
from llm_unlearn.data.rows import Row, sample
from llm_unlearn.errors import InputError
from llm_unlearn.model.adapter import Adapter, lora_shapes, require_plain_lora
from llm_unlearn.model.forward import Model
from llm_unlearn.model.loading import load_skeleton
from llm_unlearn.recipe.settings import CurvatureSettings
from llm_unlearn.runtime import processes
from llm_unlearn.runtime.files import digest
from llm_unlearn.runtime.memory import free_bytes
from llm_unlearn.scores.fitting import KINDS, REVISION
from llm_unlearn.stages.job import Job
from llm_unlearn.stages.steps import Workspace
from llm_unlearn.stages.subject import Subject

FILE = "factors.safetensors"
PARTS = [part.name for part in fields(Spectrum)]


def _rank(settings: CurvatureSettings) -> int:
    return settings.rank or KINDS[settings.kind].rank


def require_room(subject: Subject, settings: CurvatureSettings) -> None:
    """Refuse a curvature that the adapter or the memory rules out, from the shapes alone."""
    skeleton = subject.with_adapter(load_skeleton(subject.source), seed=0)
    require_plain_lora(skeleton)
    needed = 4 * KINDS[settings.kind].numbers(lora_shapes(skeleton), _rank(settings))
    weights = skeleton.num_parameters() * subject.dtype.itemsize
    if needed + weights > (free := free_bytes()):
        raise InputError(
            f"The {settings.kind} curvature of rank {_rank(settings)} needs {needed / 1e9:.1f} GB "
            f"and the model {weights / 1e9:.1f} GB, but {free / 1e9:.1f} GB are free. "
            "Lower curvature.rank, adapt fewer lora.targets, or use a larger device."
        )


def curvature_inputs(
    subject: Subject, settings: CurvatureSettings, rows: Sequence[Row]
) -> dict[str, Any]:
    """Nothing here depends on the forget rows or the method, nor on the rows' ids."""
    return {
        "model": subject.training_identity(subject.recipe.seed),
        "rows": digest([row.text for row in sample(rows, settings.rows)]),
        "kind": settings.kind,
        "rank": _rank(settings),
        "revision": REVISION,
    }


def stored_curvature(
    job: Job,
    subject: Subject,
    model: Model,
    adapter: Adapter,
    settings: CurvatureSettings,
    rows: Sequence[Row],
    stage: str,
) -> Curvature:
    kind = KINDS[settings.kind]

    def build(work: Workspace) -> None:
        examples = subject.examples(sample(rows, settings.rows))
        tensors = {
            f"{name}/{part}": getattr(spectrum, part).contiguous()
            for name, spectrum in kind.fit(model, adapter, examples, _rank(settings)).items()
            for part in PARTS
        }
        processes.on_main(lambda: save_file(tensors, work.out / FILE))

    folder = job.stored(stage, "curvature", curvature_inputs(subject, settings, rows), build)
    tensors = load_file(folder / FILE, device=str(model.device))
    names = {key.rpartition("/")[0] for key in tensors}
    factors = {name: Spectrum(*(tensors[f"{name}/{part}"] for part in PARTS)) for name in names}
    return kind.bind(model, adapter, factors)
