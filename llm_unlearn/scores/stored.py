"""The log-probabilities of a request's rows under a model, kept in the store."""

from collections.abc import Callable
from itertools import starmap

import pandas as pd
import torch
from safetensors.torch import load_file, save_file

from llm_unlearn.data.request import Request
from llm_unlearn.data.rows import Row, rows_digest
from llm_unlearn.model.forward import Model, TokenScores, score_tokens
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.runtime import distributed
from llm_unlearn.store.key import keyed_digest
from llm_unlearn.store.steps import Store, Workspace

FILE = "logp.safetensors"


def stored_scores(
    store: Store,
    stage: str,
    loader: ModelLoader,
    request: Request,
    load: Callable[[], Model],
    in_training: bool = False,
) -> TokenScores:
    """The scores of the forget rows and then the retain rows. Each split is stored by itself.

    Args:
        in_training: Whether `load` gives the model in training, whose precision may be another.
    """
    dtype = loader.training_dtype if in_training and loader.trains_all else loader.dtype

    def of_split(split: str, rows: list[Row]) -> dict[str, torch.Tensor]:
        def build(work: Workspace) -> None:
            scores = score_tokens(load(), loader.examples(rows), "measure")
            distributed.on_rank_zero(lambda: save_file(vars(scores), work.out / FILE))

        inputs = {"model": loader.identity, "rows": keyed_digest(rows_digest(rows))}
        inputs["products"] = str(dtype)
        activity = f"measuring {len(rows)} {split} rows"
        return load_file(store.cached(stage, "logp", activity, inputs, build) / FILE)

    forget, retain = starmap(of_split, request.splits.items())
    return TokenScores(**{name: torch.cat([forget[name], retain[name]]) for name in forget})


def row_keys(request: Request) -> pd.DataFrame:
    """`split` and `id` of the forget rows and then the retain rows."""
    keys = [(split, row.id) for split, rows in request.splits.items() for row in rows]
    return pd.DataFrame(keys, columns=["split", "id"])
