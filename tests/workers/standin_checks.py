"""Tests of the stand-in device itself. Call `check_device` in the subprocess that installs it."""

import copy
import gc
import io
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE = "standin:0"


def check_device():
    for check in CHECKS:
        check(torch.get_device_module("standin"))


def _refuses_what_cuda_refuses(module):
    x, cpu = torch.ones(3, device=DEVICE), torch.ones(3)
    for mixed in (lambda: x + cpu, lambda: torch.cat([cpu, x]), lambda: cpu[x.long()], lambda: cpu[0].add_(x[0])):
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            mixed()
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    with pytest.raises(RuntimeError, match="device type for generator"):
        x.normal_(generator=torch.Generator())
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        cpu.to("standin:1")
    assert (x * torch.tensor(2.0))[torch.tensor([0, 2])].tolist() == [2, 2]
    assert cpu.copy_(x + 2).tolist() == [3, 3, 3]


def _counts_bytes(module):
    gc.collect()
    module.reset_peak_memory_stats()
    before, capacity, module.trace_peak = module.memory_allocated(), module.capacity_bytes, True
    view = torch.zeros(1000, device=DEVICE)[:10]
    assert module.memory_allocated() == before + 4000
    del view
    assert (module.memory_allocated(), module.max_memory_allocated()) == (before, before + 4000)
    assert "_counts_bytes" in module.peak_stack[-1]
    module.capacity_bytes, module.trace_peak = before + 2**20, False
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 2\.00 MiB"):
        torch.empty(2**19, device=DEVICE)
    module.capacity_bytes = capacity
    assert module.memory_allocated() == before


def _aliases(module):
    x = torch.zeros(2, 3, device=DEVICE)
    x.T[1].add_(1)
    row, twin = x[0], copy.deepcopy(x)
    x.resize_(40, 3)[0, 0] = 5
    assert (row.tolist(), twin.tolist()) == ([5, 1, 0], [[0, 1, 0], [0, 1, 0]])
    assert torch.add(row, 1, out=torch.empty(0, device=DEVICE)).tolist() == [6, 2, 1]
    assert [(row % 2).tolist(), (row // 2).tolist(), (2**row).tolist()] == [[1, 1, 0], [2, 0, 0], [32, 2, 1]]
    parameter = nn.Parameter(torch.ones(2))
    for device in (DEVICE, "cpu", DEVICE):
        parameter.data, parameter.grad = torch.ones(len(parameter) + 1, device=device), None
        parameter.square().sum().backward()
        assert (type(parameter), parameter.grad.device) == (nn.Parameter, torch.device(device))
    assert nn.ParameterList([parameter]).cpu().to(DEVICE)[0] is parameter


def _draws_from_its_own_stream(module):
    cpu_state, state = torch.get_rng_state(), module.get_rng_state()
    first = nn.functional.dropout(torch.rand(50, device=DEVICE))
    module.set_rng_state(state)
    assert first.equal(nn.functional.dropout(torch.rand(50, device=DEVICE)))
    assert cpu_state.equal(torch.get_rng_state())
    drawn = [torch.randperm(9, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(1)) for _ in range(2)]
    assert torch.equal(*drawn)


def _trains_as_the_cpu_does(module):
    def packed(layer, x):
        return layer(nn.utils.rnn.pack_padded_sequence(x, [4, 3, 3, 2, 2, 1]))[0].data

    encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    for model, call in [
        (nn.Sequential(nn.Conv1d(6, 4, 3), nn.BatchNorm1d(4), nn.SiLU()), nn.Module.__call__),
        (nn.LSTM(8, 5, 2), packed),
        (nn.GRU(8, 5, bidirectional=True), packed),
        (encoder, nn.Module.__call__),
    ]:
        x, results = torch.randn(4, 6, 8), []
        for device in ("cpu", DEVICE):
            moved = copy.deepcopy(copy.deepcopy(model).to(device))
            call(moved, x.to(device)).sin().sum().backward()
            gradients = [each.grad.clone() for each in moved.parameters()]
            torch.optim.AdamW(moved.parameters(), eps=1e-2, fused=True).step()
            with torch.inference_mode():
                results.append([*gradients, call(moved.eval(), x.to(device))])
        assert_close(*results, check_device=False, atol=1e-4, rtol=1e-4)


def _solves(module):
    x = torch.randn(9, 4, device=DEVICE)
    gram = x.T @ x
    values, vectors = torch.linalg.eigh(gram)
    factor = torch.linalg.cholesky(gram)
    for product in (vectors * values @ vectors.T, factor @ factor.T, torch.mm(*torch.linalg.qr(gram))):
        assert_close(product, gram, atol=1e-4, rtol=1e-4)
    assert_close(torch.linalg.solve(gram, gram), torch.eye(4, device=DEVICE), atol=1e-3, rtol=0)


def _serves_modes_and_hooks(module):
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    layer, x = nn.Linear(3, 3, device=DEVICE), torch.ones(3, 3, device=DEVICE)
    with Functions(), Operations():
        torch.mm(x, x)
    assert seen == [torch.mm, torch.ops.aten.mm.default]
    layer.weight.register_post_accumulate_grad_hook(seen.append)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.cpu, lambda saved: saved.to(DEVICE)):
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast("standin", dtype):
                y = layer(x)
                assert (y.dtype, y.softmax(1).dtype) == (dtype, torch.float32)
    y.sum().backward()
    assert seen[-1] is layer.weight
    assert layer.weight.grad.tolist() == [[3] * 3] * 3


def _saves_and_loads(module):
    x = torch.arange(4.0, device=DEVICE)
    with tempfile.TemporaryDirectory() as folder:
        save_file({"x": x}, path := Path(folder, "x.safetensors"))
        assert load_file(path)["x"].to(DEVICE).equal(x)
    torch.save(x, buffer := io.BytesIO())
    assert torch.load(io.BytesIO(buffer.getvalue())).equal(x)


CHECKS = [
    _refuses_what_cuda_refuses,
    _counts_bytes,
    _aliases,
    _draws_from_its_own_stream,
    _trains_as_the_cpu_does,
    _solves,
    _serves_modes_and_hooks,
    _saves_and_loads,
]
