"""Fetching models from the Hugging Face hub."""

import re
from http.client import IncompleteRead
from pathlib import Path
from urllib.error import HTTPError, URLError

from evoprune.pruning.spec.errors import SpecError, TransientError, describe
from evoprune.pruning.spec.optional import require

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.codes"]
_PASSING_STATUSES = (408, 429)  # besides 5xx
# By name, since the hub's client has changed its HTTP library between releases.
_NETWORK_ERRORS = {"NetworkError", "TimeoutException", "RemoteProtocolError", "ProxyError", "XetDownloadError"}
_XET_NETWORK_ERROR = re.compile(r"CAS (service|client) error", re.IGNORECASE)  # Its Rust client raises RuntimeError.


def download(name: str, revision: str | None = None) -> Path:
    """The hub's folder for this id, with one copy of the weights. The folder's name is the commit."""
    shown = f"hf:{name}@{revision}" if revision else f"hf:{name}"
    hub = require("huggingface_hub", "hf", shown)
    try:
        for weights in ("model*.safetensors", "pytorch_model*.bin"):
            patterns = [*_SMALL_FILES, weights]
            folder = Path(
                hub.snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")
            )
            revision = folder.name  # A branch could move between the two requests.
            if any(folder.glob(weights)):
                break
    except Exception as error:
        if is_transient(error):
            raise TransientError(
                f"model: {shown} could not be fetched just now ({describe(error)}). Check the network, and try again."
            ) from None
        raise SpecError(
            f"model: {shown} could not be fetched ({describe(error)}). Check the id, the revision and HF_TOKEN. "
            "A folder is given by its path, without hf:."
        ) from None
    return folder


def is_transient(error: BaseException | None) -> bool:
    """Whether a download failed for a reason that may pass: a timeout, a lost connection, 429 or 5xx."""
    while error is not None:  # The hub's client wraps the true cause in "not found in the cache".
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if "OfflineModeIsEnabled" in kinds:  # It is a ConnectionError, but the user asked for it.
            return False
        response = getattr(error, "response", None)
        status = error.code if isinstance(error, HTTPError) else getattr(response, "status_code", None)
        if status is not None:
            return status in _PASSING_STATUSES or status >= 500
        if isinstance(error, ConnectionError | TimeoutError | URLError | IncompleteRead) or kinds & _NETWORK_ERRORS:
            return True
        if _XET_NETWORK_ERROR.search(str(error)):
            return True
        error = error.__cause__
    return False


def cached_folder(name: str, revision: str | None) -> Path | None:
    """The folder of that name, or the hub's copy if it is already here."""
    if name and Path(name).is_dir():
        return Path(name)
    try:
        config = require("huggingface_hub", "hf", name).try_to_load_from_cache(name, "config.json", revision=revision)
    except ValueError:
        return None
    return Path(config).parent if isinstance(config, str) else None
