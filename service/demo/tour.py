"""The demo: what a user would do, step by step."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import nn

from evoprune.pruning.export.artifacts import LOADER, PACKED
from evoprune.pruning.spec.errors import JobError
from evoprune.service.cli.progress import as_event, show_progress
from evoprune.service.cli.summary import print_summary
from evoprune.service.cli.terminal import console, text
from evoprune.service.client.client import Client
from evoprune.service.demo import digits
from evoprune.service.out_folder import claim_folder, copy_artifacts
from evoprune.service.server import Server
from evoprune.service.settings import Settings

_BUDGET = "accuracy:1pt"


def _say(message: str) -> None:
    console().print(text(message, "bold"), soft_wrap=True)


def run_demo(out: Path | None) -> None:
    if out:
        claim_folder(out, fingerprint="")
    with tempfile.TemporaryDirectory(prefix="evoprune-demo-") as temporary:
        folder, splits = Path(temporary), digits.load_splits()
        own = Settings.model_construct()  # never the database or the store of a real server
        with Server(folder / "home", "127.0.0.1", 0, False, own) as server:
            _say(f"1. The service and its dashboard are on {server.url}")
            _say(f"2. Training a network on {len(splits['train'][0])} handwritten digits")
            dense = digits.train(*splits["train"])
            with Client(server.url, api_key="") as client:
                _prune_over_http(client, dense, splits, folder)
        _say("5. Loading the pulled checkpoint with its own load.py, and scoring it on the test digits")
        pruned = runpy.run_path(str(folder / "pulled" / LOADER))["load_pruned"](
            digits.network(), folder / "pulled" / PACKED
        )
        for label, model in (("before", dense), ("after", pruned)):
            accuracy = digits.accuracy(model, *splits["test"])
            console().print(f"   {label:6}  accuracy {accuracy:.2%}  {digits.nonzero(model):6,} non-zero parameters")
        if out:
            copy_artifacts(folder / "pulled", out)
            _say(f"The checkpoint is in {out}")


def _prune_over_http(client: Client, dense: nn.Module, splits: dict[str, digits.Pair], folder: Path) -> None:
    files = {"weights": dense.state_dict()} | {field: {"x": x, "y": y} for field, (x, y) in splits.items()}
    paths: dict[str, Any] = {field: folder / f"{field}.safetensors" for field in files}
    for field, tensors in files.items():
        save_file(tensors, paths[field])
    job = client.submit(name="digits", model="builtin:mlp", budget=_BUDGET, **paths)
    _say(f"3. Submitted over HTTP as {job.id}, with the budget {_BUDGET}")
    with show_progress() as show:
        job = client.wait(job, lambda event: show(as_event(event)))
    if job.report is None:
        raise JobError(f"The demo's job did not succeed: {job.message}")
    client.pull(job, folder / "pulled")
    _say(f"4. Pulled {len(job.artifacts)} artifacts\n")
    print_summary(job.report)
    console().print()
