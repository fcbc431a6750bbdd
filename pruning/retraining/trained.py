"""What retraining may change beside the pruned weights."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.models.weights import NORMS, Weight, matches


def trained_vectors(model: nn.Module, dense: DenseModel, weights: list[Weight], exclude: list[str]) -> list[str]:
    """The biases of pruned layers and the parameters of normalisations, unless `exclude` matches them."""
    pruned = {name.rpartition(".")[0] for weight in weights for name in weight.names}
    modules, parameters = dict(model.named_modules(remove_duplicate=False)), dict(model.named_parameters())
    vectors = []
    for names in dense.tied:
        path = names[0].rpartition(".")[0]
        if names[0] not in parameters or names[0] in dense.overlapping or matches(names, exclude):
            continue
        vector = parameters[names[0]]
        belongs = path in pruned or isinstance(modules[path], (_BatchNorm, *NORMS))
        if belongs and vector.dim() == 1 and vector.is_floating_point():
            vectors.append(names[0])
    return vectors


@contextmanager
def tracking_statistics(model: nn.Module, vectors: list[str]) -> Iterator[list[str]]:
    """Put the trained BatchNorm layers, and only them, in training mode. Gives the names of their buffers.

    Dropout stays off: a sparse model underfits, and the dense model's outputs are regular enough.
    """
    owners = {name.rpartition(".")[0] for name in vectors}
    norms = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, _BatchNorm) and (path in owners or not module.affine)
    }
    try:
        for module in norms.values():
            module.train()
        yield [name for path, module in norms.items() for name, _ in module.named_buffers(path)]
    finally:
        for module in norms.values():
            module.eval()
