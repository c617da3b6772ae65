"""What can be checked of the GPU's paths without one."""

import pytest
import tiny
import torch
from launch import finish, start

from llm_unlearn.data.batches import Layout, collate
from llm_unlearn.model.cuda_graphs import masked_line


@pytest.mark.parametrize("layout", [Layout.SHARED, Layout.PACKED])
def test_the_masked_line_of_a_graph_gives_each_rows_plain_logits(layout):
    network, rows = tiny.network(), sorted(tiny.examples(5), key=lambda row: row.ids)
    batch = collate(rows, layout, torch.device("cpu"))
    logits = network(**masked_line(batch, 96, torch.float32)).logits[0, batch.predictors]
    found = logits.double().log_softmax(-1).gather(1, batch.labels[:, None])[:, 0]
    expected = torch.cat([tiny.plain_logp(network, row) for row in rows])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_the_gpu_check_runs_with_tiny_shapes():
    checks = ["--only", "race", "--only", "1B", "--only", "8B"]
    table = finish(start(1, tiny.ROOT / "benchmarks" / "gpu_check.py", "--tiny", *checks))
    assert "npo against" in table
    assert "| export" in table
    assert table.count("| audit") == 2
