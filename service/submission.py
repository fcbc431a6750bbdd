"""What is sent to a server: a job spec, and beside its fields those that only a server has a use for."""

from typing import Annotated

from pydantic import Field

from evoprune.pruning.spec.job import JobSpec, Text

Priority = Annotated[int, Field(ge=-1000, le=1000)]


class Submission(JobSpec):
    """A job spec, with an uploaded file's id wherever a path would stand, and how the server is to treat the job."""

    priority: Priority = Field(0, description="Of your own queued jobs, the highest goes first. Default: 0.")
    pinned: bool = Field(False, description="The job and its files never expire.")
    webhook: Text | None = Field(None, description="A URL that is told when the job ends. The server lists the hosts.")

    @property
    def spec(self) -> JobSpec:
        values = {name: getattr(self, name) for name in JobSpec.model_fields}
        return JobSpec.model_construct(self.model_fields_set & values.keys(), **values)


SERVER_FIELDS = Submission.model_fields.keys() - JobSpec.model_fields.keys()
