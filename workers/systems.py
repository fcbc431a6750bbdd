"""Which operating systems can run jobs. Members need POSIX's process groups, file locks and inherited descriptors."""

import platform

from evoprune.pruning.spec.errors import SpecError


def check_system(what: str) -> None:
    if platform.system() == "Windows":
        raise SpecError(
            f"{what} needs Linux or macOS. On Windows, run it in WSL 2 or Docker. "
            "`evoprune submit` and `evoprune.Client` can send jobs from here to a server."
        )
