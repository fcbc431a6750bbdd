"""A job's process that follows a script in place of pruning. It imports no torch, so it starts quickly.

Everything but the pruning is real: the scheduler starts it, and it reports through `job_process`.
`model_args["script"]` has one entry for each attempt, and the last is repeated. An entry is steps such as "save die".
`model_args["finally"]` is Python that runs once the artifacts are written.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

from evoprune.pruning.spec.errors import MemberLostError, SpecError, TransientError
from evoprune.pruning.spec.references import parse_model
from evoprune.service.scheduler import job_process

ERRORS = {
    "bad-input": SpecError("exclude: nothing.* matches no weight."),
    "passing": TransientError("The hub is busy."),
    "lost": MemberLostError("A member was killed."),
    "raise": KeyError("the flux capacitor"),
}


def main():
    job_process._run = run
    job_process.main()


def run(job, folder, channel, started):
    spec, notes = job_process.read_spec(job), Path(os.environ["SCRIPT_NOTES"])
    script = spec.model_args.get("script", [""])
    attempt = len(list(notes.glob(f"{spec.seed}-*.json")))  # A test gives each of its jobs a seed of its own.
    snapshot = folder / job_process.SNAPSHOT_FOLDER
    seen = {
        "job": job,
        "environment": dict(os.environ),
        "snapshot": {path.name: path.read_text() for path in snapshot.glob("*")},
    }
    (notes / f"{spec.seed}-{attempt}.json").write_text(json.dumps(seen))
    for step in script[min(attempt, len(script) - 1)].split():
        if step in ERRORS:
            raise ERRORS[step]
        if step == "die":
            os._exit(7)
        elif step == "save":
            save(snapshot, attempt + 1)
            channel.send(snapshot=True)
        elif step == "work":  # It gets further until it is told to end.
            while not (notes / "go").exists():
                save(snapshot, 1 + max(int(path.stem) for path in [Path("0"), *snapshot.glob("*.safetensors")]))
                channel.send(snapshot=True)
                time.sleep(0.1)
        elif step == "member":
            subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
        elif step == "swell":
            seen["ballast"] = bytearray(b"x") * (200 << 20)
        elif step == "wait":
            (notes / "waiting").touch()
            while not (notes / "go").exists():
                time.sleep(0.02)
        elif step == "download":
            from evoprune.pruning.models.pretrained.hub import download

            reference = parse_model(spec.model)
            with mock.patch("time.sleep"):  # The hub's client repeats a request for many seconds before it gives up.
                download(reference.name, reference.revision)
        elif step == "leak":
            print(f"Using {os.environ['HF_TOKEN']}", flush=True)
            raise ValueError(f"{os.environ['HF_TOKEN']} was refused")
    replay(Path(os.environ["SCRIPT_RESULT"]), folder / job_process.ARTIFACTS_FOLDER, channel)
    exec(spec.model_args.get("finally", ""), globals() | {"channel": channel})


def save(folder, advances):
    folder.mkdir(exist_ok=True)
    (folder / f"{advances}.safetensors").write_text(f"weights {advances}")
    files = [path.name for path in folder.glob("*.safetensors")]
    state = {"format": 2, "fingerprint": "", "advances": advances, "files": files, "seconds": 100.0 * advances}
    (folder / "part").write_text(json.dumps(state))
    (folder / "part").replace(folder / "snapshot.json")


def replay(recorded, artifacts, channel):
    for event in json.loads((recorded / "events.json").read_text()):
        channel.send(event=event)
    shutil.copytree(recorded / "artifacts", artifacts)
    report = json.loads((artifacts / "report.json").read_text())
    (artifacts / "report.json").write_text(json.dumps(report | {"process": os.getpid()}))  # No two are alike.
