"""Keeping a job apart from the settings of the program that it runs in."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

_ONE_JOB_AT_A_TIME = threading.RLock()


@contextmanager
def isolated() -> Iterator[None]:
    """Torch's global state as a job needs it, and afterwards as the caller had it.

    One thread, because the order of a sum depends on the number of threads and the answer must not.
    """
    cudnn = torch.backends.cudnn
    with _ONE_JOB_AT_A_TIME, ExitStack() as stack:
        for context in (torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad()):
            stack.enter_context(context)
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(_in_true_fp32())
        stack.enter_context(_making_tensors_on_the_cpu())
        before = torch.get_num_threads(), torch.get_default_dtype(), cudnn.benchmark, cudnn.deterministic
        torch.set_num_threads(1)
        torch.set_default_dtype(torch.float32)
        cudnn.benchmark, cudnn.deterministic = False, True
        try:
            yield
        finally:
            threads, dtype, cudnn.benchmark, cudnn.deterministic = before
            torch.set_num_threads(threads)
            torch.set_default_dtype(dtype)


@contextmanager
def _in_true_fp32() -> Iterator[None]:
    """No TF32, which cuDNN uses by default, and no bfloat16 inside fp32 products.

    Torch has an older and a newer switch for this, and refuses to read the older once they disagree. So both are set.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    parents_first = backends, cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.matmul, mkldnn.conv, mkldnn.rnn
    newer = [(each, each.fp32_precision) for each in parents_first]
    products, cudnn_tf32 = "highest", True  # the defaults, which a caller who uses the newer switch has left alone
    with suppress(RuntimeError):
        products = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        cudnn_tf32 = cudnn.allow_tf32
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False
    for each in parents_first:
        if each.fp32_precision not in ("none", "ieee"):
            each.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(products)
        cudnn.allow_tf32 = cudnn_tf32
        for each, precision in newer:
            if each.fp32_precision != precision:
                each.fp32_precision = precision


@contextmanager
def _making_tensors_on_the_cpu() -> Iterator[None]:
    """In spite of `torch.set_default_device`, or of a `with torch.device(...)` around the job."""
    with ExitStack() as stack:
        if (before := torch.get_default_device()).type != "cpu":
            torch.set_default_device(None)
            if torch.get_default_device().type == "cpu":
                stack.callback(torch.set_default_device, before)
            else:
                stack.enter_context(torch.device("cpu"))
        yield
