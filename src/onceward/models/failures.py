"""Turns what a provider said into a coded error that holds no secret."""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

from onceward.models.protocol import ModelError

_OVERFLOW = re.compile(
    r"context[ _](length|window|size|limit)|(prompt|input) is too long|request_too_large"
    r"|exceeds the maximum number of tokens|maximum prompt length"
    r"|reduce the length of the messages",
    re.IGNORECASE,
)
# Waiting cures none of these, although most of them come with the status of a rate limit.
_QUOTA = re.compile(
    r"insufficient[_ ](quota|balance|credits)|billing_(error|hard_limit)|credit[_ ]balance"
    r"|spend(ing)?[_ ]limit|usage_limit_(exceeded|reached)|specified[\w ]* API usage limits"
    r"|exceeded_current_quota|budget_exceeded|key limit exceeded|'quotaId': '\w*PerDay",
    re.IGNORECASE,
)
_OVER_RATE = re.compile(r"Limit:? (\d+), Requested:? (\d+)")
_KEY_LIKE = re.compile(r"\bsk-[\w*-]{6,}|(?<=://)[^/\s@]+(?=@)")
_SECRET_NAME = re.compile(r"(_KEY|_TOKEN|_SECRET)$")
_SHORTEST_SECRET = 6
_LONGEST_DETAIL = 600
_LONGEST_WAIT = 86_400.0
# A gateway that stops waiting does not stop the model behind it.
_GATEWAY_TIMEOUTS = (504, 524)

# An error inside a stream has a name but no status.
_STATUS_BY_NAME = {
    "authentication_error": 401,
    "bio_policy": 400,
    "context_length_exceeded": 400,
    "insufficient_quota": 429,
    "invalid_api_key": 401,
    "invalid_prompt": 400,
    "invalid_request_error": 400,
    "misalignment_policy_violation": 400,
    "model_not_found": 404,
    "not_found_error": 404,
    "overloaded_error": 529,
    "permission_error": 403,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "server_is_overloaded": 503,
    "service_unavailable": 503,
    "too_many_requests": 429,
}


class Refused(Exception):
    """A provider's error as it came. It never leaves an adapter, since it may quote the key."""

    def __init__(self, status: int | None, body: Any, headers: Mapping[str, str] | None = None):
        # Gemini wraps its error in a list.
        body = body[0] if isinstance(body, list) and body else body
        error = body.get("error", body) if isinstance(body, dict) else body
        fields = self.fields = error if isinstance(error, dict) else {"message": error}
        self.names = [str(fields[key]) for key in ("code", "type") if fields.get(key)]
        self.detail = str(fields.get("message") or fields.get("detail") or error or "no details")
        # OpenRouter's own message says only that the provider behind it failed.
        if isinstance(metadata := fields.get("metadata"), dict) and metadata.get("raw"):
            self.detail += f": {metadata['raw']}"
        self.status = status or next(filter(None, map(_status_of, self.names)), 500)
        self.retry_after = _retry_after(headers or {})

    @property
    def said(self) -> str:
        """All the words by which the error can be recognised."""
        return " ".join([*self.names, self.detail, str(self.fields.get("details") or "")])

    @property
    def excess(self) -> int:
        """By how many tokens this one request is over a whole rate limit, which no wait cures."""
        found = _OVER_RATE.search(self.detail) if "too large" in self.detail else None
        return max(0, int(found[2]) - int(found[1])) if found else 0

    def coded(
        self, model: str, secrets: Iterable[str] = (), key_env: str = "the API key"
    ) -> ModelError:
        status, said = self.status, self.said
        retryable = False
        if status == 402 or _QUOTA.search(said):
            code, remedy = "quota", "Add credit or raise the account's limit, then resume."
        elif self.excess:
            code, remedy = "context_overflow", "Send less, or raise the account's rate limit."
        elif status == 413 or (status in (400, 422) and _OVERFLOW.search(said)):
            code, remedy = "context_overflow", "Send less, or use a model with a larger window."
        elif status in (401, 403):
            code, remedy = "auth", f"Check {key_env}."
        elif status == 404 or status < 400:
            code, remedy = "not_found", "Check the model's name, the base URL and the protocol."
        elif status in (408, 409, 429) or status >= 500:
            code = {429: "rate_limited", 503: "overloaded", 529: "overloaded"}.get(status, "server")
            remedy, retryable = "", True
        else:
            code, remedy = "bad_request", "Change the request or its settings."
        message = f"{model} answered {status}: {scrub(self.detail, secrets).rstrip('.')}. {remedy}"
        return ModelError(
            f"model.{code}",
            message.rstrip(),
            retryable=retryable,
            retry_after=self.retry_after,
            billed=status in _GATEWAY_TIMEOUTS,
        )


def cut(model: str, reason: str | None = None) -> ModelError:
    why = f", with the stop reason {scrub(reason)[:80]!r}" if reason else ""
    message = f"The reply from {model} broke off{why}."
    return ModelError("model.cut", message, retryable=True, billed=True)


def stalled(model: str, seconds: float) -> ModelError:
    return ModelError(
        "model.stalled",
        f"{model} sent nothing for {seconds:g} s. If it needs longer, raise `timeout` under "
        f"[endpoints.{model.partition(':')[0]}] in onceward.toml.",
        retryable=True,
        billed=True,
    )


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """The text without these secrets, or any key from the environment."""
    keys = [value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    for secret in sorted((*keys, *secrets), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "[secret]")
    return _KEY_LIKE.sub("[secret]", text)


def scrub(text: str, secrets: Iterable[str] = ()) -> str:
    """One short, printable, redacted line."""
    line = " ".join(redact(text, secrets).split())[:_LONGEST_DETAIL]
    return "".join(c if c.isprintable() else "?" for c in line)


def _status_of(name: str) -> int | None:
    if name.isdecimal():
        return int(name) if 400 <= int(name) < 600 else None
    return 400 if "image" in name else _STATUS_BY_NAME.get(name)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    try:
        if "retry-after-ms" in headers:
            seconds = float(headers["retry-after-ms"]) / 1000
        elif date := parsedate_tz(headers.get("retry-after", "")):
            seconds = mktime_tz(date) - time.time()
        else:
            seconds = float(headers.get("retry-after", ""))
    except (ValueError, OverflowError):
        return None
    return min(seconds, _LONGEST_WAIT) if math.isfinite(seconds) and seconds > 0 else None
