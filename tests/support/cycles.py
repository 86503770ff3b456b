"""Talking to a server's Cycles routes as its clients do."""

import uuid

import httpx2

from tests.support.stores import ADMIN_KEY

USD = "USD_MICROCENTS"
CENT = 1_000_000
ACTION = {"kind": "llm.completion", "name": "a-model"}
RUNTIME = [f"reservations:{verb}" for verb in ("create", "commit", "release", "extend", "list")] + ["balances:read"]


def connect(url):
    return httpx2.Client(base_url=url, timeout=60, verify=False)  # plain HTTP: loading certificates only costs time


def fresh():
    return uuid.uuid4().hex


def amount(value, unit=USD):
    return {"unit": unit, "amount": value}


def ok(response, status=200):
    assert response.status_code == status, response.text
    return response.json()


def error(response):
    """The status and the code."""
    return response.status_code, response.json().get("error")


class Caller:
    """One key's requests. A subject's levels are keywords; any other keyword goes in the body."""

    def __init__(self, http, tenant, secret, header="X-Cycles-API-Key"):
        self.http, self.tenant, self.secret, self.header = http, tenant, secret, header

    def send(self, method, path, body=None, headers=None, content=None, **query):
        headers = {self.header: self.secret} | (headers or {})
        return self.http.request(method, path, json=body, content=content, params=query, headers=headers)

    def get(self, path, **query):
        return self.send("GET", path, **query)

    def post(self, path, body=None, **more):
        return self.send("POST", path, body, **more)

    def body(self, field, value, unit=USD, **fields):
        levels = {"tenant": self.tenant} | {
            name: fields.pop(name)
            for name in ("tenant", "workspace", "app", "workflow", "agent", "toolset", "dimensions")
            if name in fields
        }
        subject = {name: value for name, value in levels.items() if value is not None}
        return {"idempotency_key": fresh(), "subject": subject, "action": ACTION, field: amount(value, unit)} | fields

    def reserve(self, value, **fields):
        return self.post("/v1/reservations", self.body("estimate", value, **fields))

    def decide(self, value, **fields):
        return self.post("/v1/decide", self.body("estimate", value, **fields))

    def event(self, value, **fields):
        return self.post("/v1/events", self.body("actual", value, **fields))

    def hold(self, value, **fields):
        return ok(self.reserve(value, **fields))["reservation_id"]

    def step(self, id, verb, **fields):
        return self.post(f"/v1/reservations/{id}/{verb}", {"idempotency_key": fresh()} | fields)

    def commit(self, id, value, unit=USD, **fields):
        return self.step(id, "commit", actual=amount(value, unit), **fields)

    def pages(self, path, name, **query):
        """Every row of a listing, by its cursors."""
        while True:
            page = ok(self.get(path, **query))
            yield from page[name]
            assert page["has_more"] == ("next_cursor" in page)
            if not page["has_more"]:
                return
            query["cursor"] = page["next_cursor"]


class Tenant(Caller):
    """A new tenant, provisioned through the admin API, as its key with the spec's default permissions."""

    def __init__(self, http, **settings):
        name = f"t-{fresh()[:12]}"
        self.url, self.admin = str(http.base_url), Caller(http, name, ADMIN_KEY, "X-Admin-API-Key")
        ok(self.admin.post("/v1/admin/tenants", {"tenant_id": name, "name": "A tenant"} | settings), 201)
        super().__init__(http, name, None)
        self.secret = self.key().secret

    def key(self, **fields):
        made = ok(self.admin.post("/v1/admin/api-keys", {"tenant_id": self.tenant, "name": "a key"} | fields), 201)
        caller = Caller(self.http, self.tenant, made["key_secret"])
        caller.id = made["key_id"]
        return caller

    def scope(self, below=""):
        return f"tenant:{self.tenant}/{below}".rstrip("/")

    def budget(self, below, value, unit=USD, **fields):
        body = {"scope": self.scope(below), "unit": unit, "allocated": amount(value, unit)} | fields
        return ok(self.post("/v1/admin/budgets", body), 201)

    def fund(self, below, operation, value, **fields):
        body = {"operation": operation, "amount": amount(value)} | fields
        return self.post("/v1/admin/budgets/fund", body, scope=self.scope(below), unit=USD)

    def figures(self, below="", unit=USD):
        """Spent, reserved, debt and remaining."""
        [found] = [
            balance
            for balance in self.pages("/v1/balances", "balances", tenant=self.tenant)
            if (balance["scope_path"], balance["remaining"]["unit"]) == (self.scope(below), unit)
        ]
        return tuple(found[name]["amount"] for name in ("spent", "reserved", "debt", "remaining"))

    def set_status(self, status):
        return self.admin.send("PATCH", f"/v1/admin/tenants/{self.tenant}", {"status": status})
