"""Both curvatures against dense float64 matrices, and K-FAC against kronfluence."""

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from llm_unlearn.curvature.fitting import KINDS
from llm_unlearn.curvature.sketch import Sketch, probe
from llm_unlearn.errors import NumericalError
from llm_unlearn.model.forward import row_nll
from llm_unlearn.model.full_weights import FullWeights
from llm_unlearn.model.gradients import BLOCK_BYTES, gradient_blocks, row_gradients
from llm_unlearn.model.loading import prepare
from llm_unlearn.scores.leverage import influence_scores

FORGET, RETAIN = tiny.examples(4, seed=1), tiny.examples(12, seed=2)
FULL = 64  # above every layer's width, and above the number of rows


def fitted(kind, model, adapter, rank=FULL, rows=RETAIN):
    return KINDS[kind].bind(model, adapter, KINDS[kind].fit(model, adapter, rows, rank))


def dense_factors(plain, modules):
    """Each module's (G, X), from one row at a time."""
    inputs, gradients = {m: [] for m in modules}, {m: [] for m in modules}

    def tap(module, x, y):
        inputs[module].append(x[0][0, :-1].detach())
        y.register_hook(lambda g: gradients[module].append(g[0, :-1]))

    hooks = [module.register_forward_hook(tap) for module in modules]
    for row in RETAIN:
        tiny.plain_logp(plain, row).sum().backward()
    for hook in hooks:
        hook.remove()
    labels = sum(len(row.labels) for row in RETAIN)
    signals = [(torch.cat(gradients[m]), torch.cat(inputs[m])) for m in modules]
    return [(g.T @ g / labels, x.T @ x / len(x)) for g, x in signals]


def damped_inverse(matrix, damping):
    identity = torch.eye(len(matrix), dtype=matrix.dtype)
    return torch.linalg.inv(matrix + damping * matrix.diagonal().mean() * identity)


def dense_blocks(kind, plain):
    if kind == "lowrank":
        rows = torch.stack([tiny.plain_gradient(plain, row) for row in RETAIN])
        return [rows.T @ rows / len(rows)]
    halves = [m for n, m in plain.named_modules() if n.endswith(("A.default", "B.default"))]
    return [torch.kron(g, x) for g, x in dense_factors(plain, halves)]


@pytest.mark.parametrize(
    ("kind", "shape"), [("kfac", "llama"), ("kfac", "bloom"), ("lowrank", "llama")]
)
def test_leverage_equals_the_dense_calculation(kind, shape):
    model, adapter = tiny.adapted(shape, dtype=torch.float64)
    plain = tiny.plain_copy(model, shape)
    forget, retain = (
        torch.stack([tiny.plain_gradient(plain, row) for row in rows]) for rows in (FORGET, RETAIN)
    )
    inverses = [damped_inverse(block, 0.1) for block in dense_blocks(kind, plain)]
    solved = torch.block_diag(*inverses) @ forget.T
    expected = torch.cat([(forget @ solved).diagonal(), (retain @ solved).norm(dim=1)])

    curvature = fitted(kind, model, adapter, rank=FULL if kind == "lowrank" else 128)
    scores = influence_scores(model, adapter, curvature, 0.1, FORGET, RETAIN)

    torch.testing.assert_close(scores["leverage"], expected, rtol=1e-4, atol=0)
    norms = torch.cat([forget, retain]).norm(dim=1)
    torch.testing.assert_close(scores["grad_norm"], norms, rtol=1e-5, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_the_filter_equals_the_dense_one(kind):
    model, adapter = tiny.adapted(dtype=torch.float64)
    blocks = dense_blocks(kind, tiny.plain_copy(model))
    dense = torch.block_diag(*(10 * b.diagonal().mean() * damped_inverse(b, 10) for b in blocks))
    vectors = torch.randn(2, len(dense), dtype=torch.float64)
    found = fitted(kind, model, adapter).filter(vectors, 10)
    torch.testing.assert_close(found, vectors @ dense, rtol=0, atol=1e-5)


def test_kfac_scores_equal_kronfluences(tmp_path):
    pytest.importorskip("kronfluence", reason="install kronfluence with --no-deps")
    from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model

    class SummedNLL(Task):
        def compute_train_loss(self, batch, model, sample=False):
            ids, labels = batch
            logits = model(input_ids=ids).logits.flatten(0, 1)
            return torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum")

        def compute_measurement(self, batch, model):
            return self.compute_train_loss(batch, model)

        def get_influence_tracked_modules(self):
            return halves

    def tensors(rows):
        return [
            (torch.tensor(r.ids[:-1]), torch.tensor((-100,) * (r.start - 1) + r.labels))
            for r in rows
        ]

    model, adapter = tiny.adapted()
    plain = tiny.plain_copy(model)
    halves = [n for n, _ in plain.named_modules() if n.endswith(("A.default", "B.default"))]
    task = SummedNLL()
    peer = Analyzer(
        "peer", prepare_model(plain, task), task, cpu=True, output_dir=tmp_path, disable_tqdm=True
    )
    factor_args = FactorArguments(strategy="kfac", use_empirical_fisher=True)
    peer.fit_all_factors("f", tensors(RETAIN), per_device_batch_size=1, factor_args=factor_args)
    peer.compute_pairwise_scores(
        "s",
        "f",
        tensors(FORGET),
        tensors(FORGET + RETAIN),
        per_device_query_batch_size=1,
        per_device_train_batch_size=1,
        score_args=ScoreArguments(damping_factor=None),  # 0.1 of each module's mean eigenvalue
    )
    # It sums each row's NLL, and averages G over all positions rather than the scored ones.
    labels = torch.tensor([len(row.labels) for row in FORGET + RETAIN])
    scored_share = labels[4:].sum() / sum(len(row.ids) - 1 for row in RETAIN)
    pairs = peer.load_pairwise_scores("s")["all_modules"] / labels[:4, None] / labels * scored_share
    expected = torch.cat([pairs[:, :4].diagonal(), pairs[:, 4:].norm(dim=0)])

    scores = influence_scores(model, adapter, fitted("kfac", model, adapter), 0.1, FORGET, RETAIN)
    torch.testing.assert_close(scores["leverage"], expected, rtol=2e-3, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_positive_influence_means_that_ascent_raises_the_loss(kind):
    model, adapter = tiny.adapted(dtype=torch.float64)
    rows = FORGET[:1] + RETAIN
    gradients = torch.stack([tiny.plain_gradient(model.network, row) for row in rows])
    (step,) = fitted(kind, model, adapter).solve(gradients[:1], 0.1)
    influence, step = gradients @ step, 1e-2 * step / step.norm()
    adapter.add(-step / 2)
    before = row_nll(model, rows)
    adapter.add(step)
    rise = row_nll(model, rows) - before
    clear = influence.abs() > 1e-4 * influence[0]
    assert influence[0] > 0
    assert torch.equal(rise[clear].sign(), influence[clear].sign())


@pytest.mark.parametrize("kind", KINDS)
def test_a_rows_score_ignores_its_neighbours_and_the_block_size(kind, monkeypatch):
    model, adapter = tiny.adapted()
    curvature = fitted(kind, model, adapter, rank=8)

    def score(retain):
        return influence_scores(model, adapter, curvature, 0.1, FORGET, retain)["leverage"][4:]

    together = score(RETAIN)
    torch.testing.assert_close(score(RETAIN[::-1]).flip(0), together, rtol=1e-4, atol=0)
    torch.testing.assert_close(score(RETAIN[:1]), together[:1], rtol=1e-4, atol=0)
    monkeypatch.setitem(BLOCK_BYTES, "cpu", 3 * adapter.vector().nbytes)
    assert [len(block) for _, block in gradient_blocks(model, adapter, FORGET)] == [3, 1]
    torch.testing.assert_close(score(RETAIN), together, rtol=1e-4, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_one_row_and_a_fresh_adapter_give_finite_scores(kind):
    model, adapter = tiny.adapted(fresh=True)
    curvature = fitted(kind, model, adapter, rank=24, rows=RETAIN[:1])
    scores = influence_scores(model, adapter, curvature, 0.1, FORGET, RETAIN)["leverage"]
    assert scores.isfinite().all()
    assert (scores > 0).all()


def test_a_non_finite_factor_names_its_module():
    model, adapter = tiny.adapted()
    adapter.layers[-1].b[0, 0] = torch.nan
    with pytest.raises(NumericalError, match=r"layers\.0\.self_attn\.q_proj\.outputs"):
        fitted("kfac", model, adapter)


@given(st.integers(1, 30), st.integers(1, 12), st.integers(0, 99))
def test_a_sketch_keeps_the_trace_and_is_exact_below_its_rank(count, rank, seed):
    generator = torch.Generator().manual_seed(seed)
    vectors = torch.randn(count, 10, dtype=torch.float64, generator=generator)
    sketch = Sketch(10, probe(10, rank, vectors), vectors)
    for part in vectors.split(4):
        sketch.add(part)
    spectrum, dense = sketch.spectrum(count, "test"), vectors.T @ vectors / count
    matrix = spectrum.times(torch.eye(10, dtype=torch.float64))
    torch.testing.assert_close(matrix.trace(), dense.trace())
    torch.testing.assert_close(10 * spectrum.mean, dense.trace())
    if count <= rank or rank >= 10:
        torch.testing.assert_close(matrix, dense, atol=1e-6, rtol=0)


@pytest.mark.parametrize("rank", [48, 200])
def test_bfloat16_vectors_keep_the_small_eigenvalues_beside_a_huge_one(rank):
    generator = torch.Generator().manual_seed(0)
    vectors = torch.randn(600, 32, generator=generator) @ torch.randn(32, 200, generator=generator)
    vectors[::50, 0] = 3000  # as at a language model's first token
    vectors = vectors.bfloat16()
    sketch = Sketch(200, probe(200, rank, vectors), torch.empty(0))
    for part in vectors.split(100):
        sketch.add(part)
    expected = torch.linalg.svdvals(vectors.double()).square()[:33].flip(0)
    found = sketch.spectrum(1, "test").values[-33:].double()
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0)
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


def test_leverage_in_bfloat16_stays_near_that_in_float32():
    half, adapter = tiny.adapted(dtype=torch.bfloat16)
    plain = tiny.plain_copy(half).float()
    curvature = fitted("kfac", half, adapter)
    gradients = torch.stack([tiny.plain_gradient(plain, row) for row in FORGET + RETAIN])
    pairs = gradients @ curvature.solve(gradients[:4], 0.1).T
    scores = influence_scores(half, adapter, curvature, 0.1, FORGET, RETAIN)
    expected = torch.cat([pairs[:4].diagonal(), pairs[4:].norm(dim=1)])
    torch.testing.assert_close(scores["leverage"], expected, rtol=0.15, atol=0)
    torch.testing.assert_close(scores["grad_norm"], gradients.norm(dim=1), rtol=0.1, atol=0)


def test_a_sketch_survives_the_rounding_of_thousands_of_equal_batches():
    vectors = torch.randn(16, 96, generator=torch.Generator().manual_seed(0))
    sketch = Sketch(96, probe(96, 32, vectors), vectors)
    for _ in range(3000):
        sketch.add(vectors)
    found = sketch.spectrum(3000, "test").times(torch.eye(96))
    assert (found - vectors.T @ vectors).norm() < 0.01 * found.norm()


@pytest.mark.parametrize(("kind", "rank"), [("llama", 64), ("gpt2", 128), ("llama", 4)])
def test_all_weights_have_autograds_row_gradients_and_the_dense_kfac(kind, rank):
    network = tiny.network(kind).double()
    weights = FullWeights(network, dict, dict, lambda: None)
    model, layer = prepare(network), weights.layers[-1]
    ((rows, gradients),) = row_gradients(model, weights, RETAIN[:2])
    expected = tiny.plain_gradient(tiny.network(kind).double(), RETAIN[rows[0]])
    torch.testing.assert_close(gradients[0, layer.span], expected[layer.span], atol=1e-6, rtol=1e-5)

    curvature = KINDS["kfac"].bind(model, weights, KINDS["kfac"].fit(model, weights, RETAIN, rank))
    block, identity = curvature.blocks[-1], lambda size: torch.eye(size).double()
    g, x = block.outputs.times(identity(32)), block.inputs.times(identity(layer.shape.inputs))
    if rank > 4:  # with fewer eigenpairs, the factors are what they are
        plain = tiny.network(kind).double()
        (exact,) = dense_factors(plain, [plain.get_submodule(layer.name)])
        torch.testing.assert_close((g, x), exact, atol=1e-6, rtol=1e-4)
    solved = layer.within(curvature.solve(gradients, 0.1))[0].flatten()
    dense = torch.kron(g.contiguous(), x.contiguous())
    damped = dense + 0.1 * dense.diagonal().mean() * identity(len(dense))
    torch.testing.assert_close(damped @ solved, layer.within(gradients)[0].flatten())


def test_a_layer_whose_output_is_changed_in_place_still_has_its_row_gradient():
    model, adapter = tiny.adapted()
    ((_, expected),) = row_gradients(model, adapter, RETAIN[:1])
    expected = expected.clone()
    for layer in model.network.get_decoder().layers:
        layer.mlp.register_forward_hook(lambda _module, _inputs, output: output.add_(0))
    ((_, found),) = row_gradients(model, adapter, RETAIN[:1])
    torch.testing.assert_close(found, expected)
