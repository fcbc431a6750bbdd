"""Sending webhooks, by the Standard Webhooks convention. Each arrives at least once, under one id."""

import base64
import hmac
import logging
import time

import httpx

from evoprune.pruning.spec.errors import SpecError
from evoprune.service.addresses import is_loopback
from evoprune.service.storage.backends import Backends
from evoprune.service.storage.outbox import Outbox, Webhook
from evoprune.service.webhook_hosts import allowed_url

log = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 10
_MOST_TRIES, _LONGEST_PAUSE_SECONDS = 20, 6 * 3600  # By default they span three days.


def send_due(backends: Backends) -> None:
    outbox = Outbox(backends.engine)
    while webhook := outbox.take(seconds=3 * _TIMEOUT_SECONDS):
        fault, is_final = _send(webhook, backends)
        if fault is None:
            outbox.settle(webhook, "delivered")
            continue
        log.warning("Try %d of a webhook failed: %s", webhook.tries, fault, extra={"job": webhook.job_id})
        if is_final or webhook.tries >= _MOST_TRIES:
            outbox.settle(webhook, f"given up after try {webhook.tries}: {fault}")
        else:
            pause_seconds = min(backends.settings.retry_seconds * 3 ** (webhook.tries - 1), _LONGEST_PAUSE_SECONDS)
            outbox.settle(webhook, f"pending after try {webhook.tries}: {fault}", pause_seconds)


def _send(webhook: Webhook, backends: Backends) -> tuple[str | None, bool]:
    """What went wrong, if anything, and whether the receiver wants no further tries."""
    headers = _signed_headers(webhook, backends.owners.webhook_secret(webhook.owner))
    try:
        url = allowed_url(webhook.url, backends.settings)  # The list may have changed since the submission.
        # A redirect could lead to a host that is not listed, so none is followed. The answer's body is never read.
        with (
            httpx.Client(timeout=_TIMEOUT_SECONDS, trust_env=not is_loopback(url.host)) as client,
            client.stream("POST", url, content=webhook.body, headers=headers) as answer,
        ):
            fault = None if answer.is_success else f"the host answered {answer.status_code}"
            return fault, answer.status_code == httpx.codes.GONE
    except SpecError as error:
        return error.detail, False
    except httpx.HTTPError as error:
        return f"the host did not answer ({type(error).__name__})", False
    except Exception as error:  # The machine's proxy or certificates may be set wrongly. It counts as a try too.
        log.exception("A webhook could not be sent", extra={"job": webhook.job_id})
        return f"the server could not send it ({type(error).__name__})", False


def _signed_headers(webhook: Webhook, secret: str) -> dict[str, str]:
    key, timestamp = base64.b64decode(secret.removeprefix("whsec_")), str(int(time.time()))
    signature = hmac.digest(key, f"{webhook.id}.{timestamp}.{webhook.body}".encode(), "sha256")
    return {
        "content-type": "application/json",
        "webhook-id": webhook.id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }
