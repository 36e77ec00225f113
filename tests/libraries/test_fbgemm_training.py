"""FBGEMM trains the same after register() of all its schemas."""

import pytest
import torch

from harness.command import gen

training = pytest.importorskip(
    "fbgemm_gpu.split_table_batched_embeddings_ops_training",
    reason="`make libraries` installs it",
)


def trained():
    """The weights before and after a step, and the gradient of the samples' weights."""
    torch.manual_seed(0)
    table = 10, 4, training.EmbeddingLocation.HOST, training.ComputeDevice.CPU
    bags = training.SplitTableBatchedEmbeddingBagsCodegen(
        [table, table], optimizer=training.OptimType.EXACT_ADAGRAD, learning_rate=0.1
    )
    before = bags.weights_host.detach().uniform_().clone()
    indices, offsets = torch.tensor([1, 2, 2, 5, 7, 0]), torch.tensor([0, 2, 3, 5, 6])
    weights = torch.rand(6, requires_grad=True)
    first, second = (bags(indices, offsets, weights * 2) for _ in range(2))
    (first * second).sum().backward()
    return before, bags.weights_host.detach(), weights.grad, indices._version


def test_a_training_step(module_from, tmp_path):
    schemas = tmp_path / "fbgemm.yaml"
    gen("dump", "--import", "fbgemm_gpu", "--namespace", "fbgemm", "-o", schemas)
    module = module_from("fbgemm_kernels", schemas)
    assert "fbgemm::bounds_check_indices" in module.library.kernels
    wanted = trained()
    assert not torch.equal(wanted[0], wanted[1])
    with module.register():
        torch.testing.assert_close(trained(), wanted, rtol=0, atol=0)
