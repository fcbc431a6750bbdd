"""/v1/usage and /v1/webhook-secret"""

from fastapi import APIRouter, Response
from pydantic import BaseModel

from evoprune.service.api.context import Service
from evoprune.service.records import Usage

router = APIRouter(prefix="/v1", tags=["owners"])


class WebhookSecret(BaseModel):
    secret: str


@router.get("/usage")
def get_usage(service: Service) -> Usage:
    """Whose key this is, the bytes and devices that they use, and their limits."""
    return service.backends.owners.usage(service.owner)


@router.get("/webhook-secret")
def get_webhook_secret(service: Service, response: Response) -> WebhookSecret:
    """With which your jobs' webhooks are signed."""
    response.headers["Cache-Control"] = "no-store"
    return WebhookSecret(secret=service.backends.owners.webhook_secret(service.owner))


@router.post("/webhook-secret")
def renew_webhook_secret(service: Service) -> WebhookSecret:
    """Replaces it, also for the webhooks that are still to be sent."""
    return WebhookSecret(secret=service.backends.owners.webhook_secret(service.owner, renew=True))
