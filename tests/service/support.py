"""Running commands and scripted jobs, for the tests of the service."""

import os
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from typer.testing import CliRunner

from evoprune.service.cli.app import app
from evoprune.service.scheduler import landlock
from evoprune.service.submission import Submission
from tests.forking import forked_processes
from tests.support import alive

SPEC = Submission(model="builtin:mlp", data="file_0", target="2x")
GPUS = {"gpu-a": "cuda:0", "gpu-b": "cuda:1"}
HAS_LANDLOCK = landlock.abi_version() >= landlock.FILES_ABI
SCRIPTED_MODULE = "tests.service.scripted_job"
_WITH_SCRIPTED_JOBS = f"""
from evoprune.__main__ import main
from evoprune.service.scheduler import supervision
supervision._JOB_MODULE = {SCRIPTED_MODULE!r}
main()
"""

# Other tests get SQLite and a folder.
on_both_backends = pytest.mark.parametrize("places", ["sqlite and a folder", "postgresql and s3"], indirect=True)


def spec_with(**changes):
    return Submission(**SPEC.model_dump(exclude_unset=True) | changes)


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def invoke(*arguments, **variables):
    """Run an `evoprune` command in this process. The result has `exit_code`, `stdout` and `stderr`."""
    return CliRunner().invoke(app, [str(each) for each in arguments], env=variables, catch_exceptions=False)


def remote(http, *arguments, **variables):
    return invoke(*arguments, EVOPRUNE_SERVER=str(http.base_url), **variables)


def script(*attempts):
    """The field of a spec that tells `scripted_job` what to do."""
    return {"model_args": {"script": list(attempts)}}


@contextmanager
def started(*arguments, **variables):
    """A server or scheduler in a process of its own, with scripted jobs. Also the log line that says it is up."""
    command = [sys.executable, "-P", "-c", _WITH_SCRIPTED_JOBS, *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | variables) as process:
        try:
            yield process, next(line for line in process.stderr if "Serving on" in line or "Scheduling on" in line)
        finally:
            process.kill()


def job_processes(parent=None):
    """Each job's process, followed by its members."""
    children = [each for each in psutil.Process(parent).children() if alive(each)]
    jobs = [each for each in children if any(name in str(each.cmdline()) for name in ("job_process", SCRIPTED_MODULE))]
    if parent is None:
        jobs += filter(alive, forked_processes())
    return [process for job in jobs for process in (job, *job.children())]
