"""The "Nx" of events, tables and charts. It is always over the whole model, with what cannot be pruned."""

GAINS = {
    "weights": "fewer weights",
    "macs": "fewer MACs",
    "latency": "faster by the latency table",
    "bytes": "smaller file",
}


def size_scale(minimized: str, dense_cost: float, dense: dict[str, float]) -> tuple[float, float]:
    """A cost's factor is `whole / (fixed + cost)`. `dense` has the model's `parameters`, `nonzero` and `macs`."""
    sizes = {"weights": (dense["parameters"], dense["nonzero"]), "macs": (dense["macs"], dense["macs"])}
    whole, before = sizes.get(minimized, (dense_cost, dense_cost))
    return max(whole, dense_cost), max(before - dense_cost, 0)


def times(factor: float) -> str:
    return f"{factor:,.{2 if factor < 2 else 1 if factor < 1000 else 0}f}x"
