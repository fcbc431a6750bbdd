"""Where a webhook may go. Otherwise any owner could make the server send requests into its own network."""

import httpx

from evoprune.pruning.spec.errors import SpecError
from evoprune.service.settings import Settings

_PORTS = {"http": 80, "https": 443}


def allowed_url(text: str, settings: Settings) -> httpx.URL:
    """The request goes to the very URL that is returned, so no second parser can read another host in it."""
    try:
        url = httpx.URL(text)
        host = url.raw_host.decode()
        has_valid_port = url.port is None or 0 < url.port < 65536
        is_plain = url.scheme in _PORTS and host and not url.userinfo and has_valid_port
    except (httpx.InvalidURL, UnicodeError):
        is_plain = False
    if not is_plain:
        raise SpecError("write it as https://HOST/PATH or http://HOST/PATH, with no user or password.", field="webhook")
    hosts, host = settings.webhook_hosts, f"[{host}]" if ":" in host else host
    if host not in hosts and f"{host}:{url.port or _PORTS[url.scheme]}" not in hosts:
        listed = f"only to {', '.join(hosts)}" if hosts else "to no host"
        raise SpecError(
            f"this server sends webhooks {listed}. Ask its operator to add {url.netloc.decode()} to "
            "EVOPRUNE_WEBHOOK_HOSTS, or leave the webhook out.",
            field="webhook",
        )
    return url
