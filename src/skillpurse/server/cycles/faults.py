"""The protocol's errors. The two specs each have a list of codes, and a reply may use only its own."""

from collections.abc import Sequence
from typing import Any

from skillpurse.ledger.rules.cycles.outcomes import Denial

# Every other code is a conflict with the ledger's state: 409.
_STATUSES = {
    "INVALID_REQUEST": 400,
    "UNIT_MISMATCH": 400,
    "UNAUTHORIZED": 401,
    "FORBIDDEN": 403,
    "INSUFFICIENT_PERMISSIONS": 403,
    "NOT_FOUND": 404,
    "BUDGET_NOT_FOUND": 404,
    "TENANT_NOT_FOUND": 404,
    "RESERVATION_EXPIRED": 410,
    "LIMIT_EXCEEDED": 429,
    "INTERNAL_ERROR": 500,
}
_IN_RUNTIME_WORDS = {
    "BUDGET_NOT_FOUND": "NOT_FOUND",
    "TENANT_SUSPENDED": "FORBIDDEN",
    "INSUFFICIENT_PERMISSIONS": "FORBIDDEN",
}


class Fault(Exception):
    def __init__(
        self,
        code: str,
        message: str,
        details: dict[str, Any] | None = None,
        *,
        status: int | None = None,
        headers: Sequence[tuple[bytes, bytes]] = (),
    ) -> None:
        self.code, self.message, self.details, self.headers = code, message, details, headers
        self._status = status

    @classmethod
    def of(cls, denial: Denial) -> "Fault":
        if denial.code == "CONFLICT":
            return cls("INVALID_REQUEST", denial.message, status=409)
        return cls(denial.code, denial.message, denial.details)

    def worded(self, *, admin: bool) -> tuple[int, dict[str, Any]]:
        code = self.code if admin else _IN_RUNTIME_WORDS.get(self.code, self.code)
        body: dict[str, Any] = {"error": code, "message": self.message}
        if self.details:
            body["details"] = self.details
        return self._status or _STATUSES.get(code, 409), body


def invalid(message: str) -> Fault:
    return Fault("INVALID_REQUEST", message)
