"""Where a webhook may go, and what it says. It is signed as Standard Webhooks specifies."""

import binascii
import json
import re
import time
from datetime import UTC, datetime
from urllib.parse import urlsplit

from calibrant.errors import SpecError
from calibrant.jobs.records import Job
from calibrant.system.settings import Settings

_DEFAULT_PORTS = {"http": 80, "https": 443}


def check_webhook(url: str, settings: Settings) -> None:
    """Refuse a URL that the operator has not allowed, or that could not be signed for."""
    import httpx  # The very parser that will make the request, so that the two cannot disagree.

    try:
        parsed = httpx.URL(url)
        host, port = parsed.raw_host.decode().lower(), parsed.port or _DEFAULT_PORTS[parsed.scheme]
    except (httpx.InvalidURL, KeyError, ValueError):
        raise SpecError("webhook_not_allowed", "the webhook is not an http:// or https:// URL") from None
    if not any(_allows(entry, host, port) for entry in settings.webhook_hosts):
        raise SpecError(
            "webhook_not_allowed",
            f"webhooks may not go to {host}, port {port}; the operator can add it to CALIBRANT_WEBHOOK_HOSTS",
        )
    if settings.webhook_secret is None:
        raise SpecError(
            "webhook_not_allowed", "webhooks are signed, so the operator has to set CALIBRANT_WEBHOOK_SECRET"
        )


def _allows(entry: str, host: str, port: int) -> bool:
    try:
        allowed = urlsplit(entry if "//" in entry else f"//{entry}")
        name, only_port = allowed.hostname or "", allowed.port
    except ValueError:
        return False
    fits = host.endswith(name[1:]) if name.startswith("*.") else host == name
    return bool(host) and fits and only_port in (None, port)


def signed_request(job: Job, secret: str) -> tuple[bytes, dict[str, str]]:
    """Return the body and the headers."""
    summary = job.model_dump(mode="json", exclude={"spec", "webhook"})
    body = json.dumps({"type": "job.ended", "timestamp": summary["finished_at"], "data": summary}).encode()
    timestamp = str(int(time.time()))
    return body, {
        "content-type": "application/json",
        "webhook-id": job.id,
        "webhook-timestamp": timestamp,
        "webhook-signature": sign(secret, job.id, timestamp, body),
    }


def sign(secret: str, message_id: str, timestamp: str, body: bytes) -> str:
    """The standard's secrets are `whsec_` and a key in base64. Any other text is the key itself."""
    from standardwebhooks import Webhook

    try:
        signer = Webhook(secret if re.fullmatch(r"whsec_[A-Za-z0-9+/]+=*\s*", secret) else secret.encode())
    except binascii.Error:
        signer = Webhook(secret.encode())
    return signer.sign(message_id, datetime.fromtimestamp(int(timestamp), UTC), body)
