"""The Hugging Face hub as the service meets it: whose login a job uses, and which commit a model's name means.

Nothing here imports torch.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

import httpx

from evoprune.pruning.spec.errors import SpecError

TOKEN_HEADER = "Hub-Token"
_TOKEN = re.compile(r"[\w.~+/=-]{8,4096}", re.ASCII)  # the characters of a bearer token, by RFC 6750
_COMMIT = re.compile(r"[0-9a-f]{40}")
_LOOKUP_SECONDS = 5  # A submission waits for the lookup, and the job can do without it.

_HUB_VARIABLES = re.compile(r"(HF|HUGGINGFACE|HUGGING_FACE)_.*|(PYTORCH_)?TRANSFORMERS_CACHE")
# Of those, the ones that say how to reach the hub. Any other may be a credential or lead to one, or to a cache.
_CONNECTION_VARIABLES = re.compile(
    r"HF_ENDPOINT|HF_HUB_(OFFLINE|\w+_TIMEOUT|DISABLE_(XET|TELEMETRY|SYMLINKS))|HF_XET_HIGH_PERFORMANCE"
)
_OVERRIDE_A_TOKEN = ("HF_OIDC_RESOURCE", "HF_HUB_DISABLE_IMPLICIT_TOKEN")


def comes_from_hub(model: str) -> bool:
    return model.lower().startswith(("hf:", "timm:"))


def checked_token(token: str | None) -> str | None:
    """None for an empty one. The error never repeats it."""
    token = (token or "").strip()
    if token and not _TOKEN.fullmatch(token):
        raise SpecError("it is too short, or holds characters that no token has. Copy it again.", field="hub_token")
    return token or None


def own_token() -> str | None:
    """The token that the hub's library would use in this process: from HF_TOKEN, or from `hf auth login`."""
    if _is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        return None
    try:
        from huggingface_hub import get_token
    except ImportError:
        return os.environ.get("HF_TOKEN")
    return get_token()


def own_home() -> Path:
    """The folder in which the hub's library would keep this process's login."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return _expanded(os.environ.get("HF_HOME") or f"{caches}/huggingface")


def own_cache() -> Path:
    named = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return _expanded(named) if named else own_home() / "hub"


def is_offline() -> bool:
    return _is_on("HF_HUB_OFFLINE") or _is_on("TRANSFORMERS_OFFLINE")


def job_environment(inherited: Mapping[str, str], token: str | None, own_folder: Path | None) -> dict[str, str]:
    """The variables for a job's process. With `own_folder`, they lead to no login or cache but the one there.

    The cache matters as much as the login: when the hub refuses a request, its library falls back to what is cached.
    """
    environment = dict(inherited)
    if own_folder:
        for name in inherited:
            if _HUB_VARIABLES.fullmatch(name) and not _CONNECTION_VARIABLES.fullmatch(name):
                del environment[name]
        environment |= {"HF_HOME": str(own_folder), "NETRC": os.devnull}
    if token:
        for name in _OVERRIDE_A_TOKEN:
            environment.pop(name, None)
        environment["HF_TOKEN"] = token
    return environment


def find_commit(repository: str, revision: str, token: str | None) -> str | None:
    """The commit that a branch or tag names now. None if the hub does not say: the job then asks, and reports why."""
    if _COMMIT.fullmatch(revision):
        return revision
    if is_offline():
        return None
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    url = f"{endpoint}/api/models/{repository}/revision/{quote(revision, safe='')}"
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        answer = httpx.get(url, headers=headers, timeout=_LOOKUP_SECONDS, follow_redirects=True)
        commit = str(answer.raise_for_status().json()["sha"])
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError, TypeError):
        return None
    return commit if _COMMIT.fullmatch(commit) else None


def _expanded(path: str) -> Path:
    return Path(os.path.expandvars(os.path.expanduser(path))).absolute()  # noqa: PTH111 (It needs no home to exist.)


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE")
