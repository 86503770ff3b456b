"""Each form on a phone, with an ended session, a second click and Back. One server and one browser do for all."""

from typing import NamedTuple

import pytest
from playwright.sync_api import expect

from skillpurse.ledger.rows import Note
from skillpurse.tasks import commands as tasks
from skillpurse.tasks.limits import set_limit
from tests.support.console import Worker, create, sign_in
from tests.support.stores import serve


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("forms") / "ledger.db") as store:
        yield store


def asks(ledger, task):
    Worker(ledger, task).ask("refund", {"amount": 80})


def loses_an_outcome(ledger, task):
    Worker(ledger, task).call("mail", "0.01", kind="effect", report="unknown")


def loses_an_estimate(ledger, task):
    Worker(ledger, task).call("model", "0.01", report="unknown", bounded=False)


def is_paused(ledger, task):
    tasks.set_task_state(ledger, task, "paused", "test")


def has_a_limit(ledger, task):
    set_limit(ledger, f"customer={task}", 10**8, "month", "test")


class Case(NamedTuple):
    link: str  # that opens the form
    button: str
    notice: str
    prepare: object = None
    typed: dict | None = None
    is_reviewed: bool = False
    start: str = "/tasks/{task}"
    role: str = "setup"


CASES = {
    "fund": Case("Fund", "Confirm and fund", "cost +$1.00", None, {"Cost in dollars": "1"}, is_reviewed=True),
    "pause": Case("Pause", "Confirm and pause", "paused"),
    "resume": Case("Resume", "Confirm and resume", "open", is_paused),
    "close": Case("Close", "Confirm and close", "closed"),
    "confirm": Case("Review", "Confirm", "Confirmed refund", asks, role="approver"),
    "deny": Case("Review", "Deny", "Denied refund", asks, role="approver"),
    "reconcile": Case("Reconcile", "Confirm and reconcile", "it happened", loses_an_outcome, role="approver"),
    "adjust": Case("Enter its cost", "Confirm and adjust", "to $0.03", loses_an_estimate, {"Cost in dollars": "0.03"}),
    "top-up": Case("Top up", "Confirm and top up", "Added $2.00", has_a_limit, {"Dollars": "2"}, is_reviewed=True),
    "change": Case("Change", "Set the limit", "to $7.00 a month", has_a_limit, {"Dollars": "7"}),
    "remove": Case("Change", "Remove", "no limit of its own", has_a_limit),
    "set": Case(
        "Set a limit", "Set the limit", "$4.00 a month", None, {"Label": "a=b", "Dollars": "4"}, start="/limits"
    ),
    "tenant": Case("Set", "Set the limit", "$900.00 a month", None, {"Dollars": "900"}, start="/limits"),
}


def click_and_lose_the_answer(page, button):
    """The form reaches the server. The browser gets a 204 in place of the answer, so it stays on the form."""

    def intercept(route):
        if route.request.method != "POST":  # the browser fetches the page's icon whenever it likes
            route.continue_()
            return
        route.fetch(max_redirects=0)
        route.fulfill(status=204)

    with page.route("**/*", intercept), page.expect_response(lambda reply: reply.status == 204):
        button.click(no_wait_after=True)


@pytest.mark.parametrize("task", CASES)
def test_a_form_outlasts_its_session_and_makes_its_change_once(served, ledger, page, task):
    case, key = CASES[task], served.make_key(CASES[task].role)
    create(ledger, task, labels={"customer": task})
    if case.prepare:
        case.prepare(ledger, task)

    def notes():
        return [*ledger.page(Note, group=task), *ledger.page(Note, group="")]

    def reasons_of_changes():
        return [note.detail.get("reason") for note in notes() if note not in before]

    before = notes()
    page.set_viewport_size({"width": 390, "height": 800})
    sign_in(page, served, case.start.format(task=task), key)
    page.locator("main").get_by_text(case.link, exact=True).click()
    for label, text in (case.typed or {}).items():
        page.get_by_role("textbox", name=label).fill(text)
    button, reason = (
        page.get_by_role("button", name=case.button, exact=True),
        page.get_by_role("textbox", name="Reason"),
    )
    if case.is_reviewed:
        page.get_by_role("button", name="Review").click()
    button.wait_for()
    reason.fill(f"Why {task}")
    if task == "reconcile":
        page.get_by_role("radio", name="It happened").check()

    page.context.clear_cookies()
    button.click()
    expect(page.get_by_role("alert")).to_contain_text("session had ended")
    page.errors[:] = [error for error in page.errors if "401" not in error]
    page.get_by_label("Key").fill(key)
    page.keyboard.press("Enter")
    expect(reason).to_have_value(f"Why {task}")
    assert reasons_of_changes() == []

    click_and_lose_the_answer(page, button)
    assert reasons_of_changes() == [f"Why {task}"]
    button.click()
    expect(page.get_by_role("status")).to_contain_text(case.notice)

    page.go_back()
    expect(page.locator("main form")).to_be_visible()
    if button.count():
        button.click()
        expect(page.get_by_role("status")).to_contain_text(case.notice)
    assert reasons_of_changes() == [f"Why {task}"]


def test_enter_in_the_reason_answers_nothing_and_a_yes_leads_back_to_the_inbox(served, ledger, page):
    create(ledger, "enter")
    asks(ledger, "enter")
    sign_in(page, served, "/inbox?show=unconfirmed", served.make_key("approver", "enter"))
    expect(page.locator(".concern .arguments dd")).to_have_text("80")
    page.get_by_role("link", name="Review").click()
    page.get_by_role("textbox", name="Reason").press("Enter")
    page.get_by_role("button", name="Deny").click()
    expect(page.get_by_role("status")).to_have_text("Denied refund for enter.")
    expect(page.get_by_text("Nothing here")).to_be_visible()
    Worker(ledger, "enter").ask("refund", {"amount": 90}, "another")
    expect(page.locator(".concern .arguments dd")).to_have_text("90")


def test_spend_is_regrouped_exported_and_reached_from_a_limit_that_was_searched_for(served, ledger, page):
    for task, cost in (("north", "0.04"), ("south", "0.02")):
        create(ledger, task, labels={"region": task})
        Worker(ledger, task).call("model", cost)
    set_limit(ledger, "region=*", 10**8, "day", "test")
    sign_in(page, served, "/limits")
    page.get_by_label("Search labels").fill("NOR")
    expect(page.locator("#list tbody th")).to_have_text(["region=north"])
    page.locator("#list tbody th a").click()
    expect(page.locator("#total")).to_have_text("$0.04")
    page.get_by_label("By", exact=True).select_option("region")
    page.get_by_label("Only the label").fill("region=*")
    page.get_by_role("button", name="Show").click()
    expect(page.get_by_label("Legend").locator("li")).to_have_text(["north", "south"])
    north, south = (box.bounding_box()["height"] for box in page.locator(".bars rect").all())
    assert north == pytest.approx(2 * south, abs=1)
    with page.expect_download() as download:
        page.get_by_role("link", name="Export CSV").click()
    assert '"north","1","0","0.04"' in download.value.path().read_text()
    page.go_back()
    expect(page.locator("#total")).to_have_text("$0.04")
