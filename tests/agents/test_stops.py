"""A day of coding under a cap: one command to start, a stop that explains itself, and a resume after funding."""

import itertools
import re
import shlex

import pytest

from tests.agents.clis import A_CENT_A_CALL, ANSWER, CLIS, MODEL, PROMPT, following
from tests.agents.conftest import agent_site
from tests.agents.window import on_a_terminal

pytestmark = [pytest.mark.agents, pytest.mark.timeout(900)]


def main_requests(site):
    return [request.raw.decode() for request in site.provider.requests if request.tools]


def test_after_a_stop_and_funding_the_printed_command_resumes_the_conversation(site, cli):
    site.home.policy(MODEL + A_CENT_A_CALL)
    site.commit_all()
    site.provider.script = following(cli.shell(f"echo STEP-70{count} | tr A-Z a-z") for count in itertools.count())
    # opencode retries an error whose text holds 500.
    ran = site.home.run("exec", "--task", "t-500", "--cost", "0.045", "--", *cli.command, code=124)
    window, _, report = (ran.stdout + ran.stderr).replace("\u2060", "").partition("skillpurse: task t-500 after")
    needs = "The next call needs $0.01 at its worst case, and $0.005 is left."
    assert (needs in window, "skillpurse task fund t-500 --cost" in window, needs in report) == (True, True, True)
    assert not re.search("reconnecting|retrying", window, re.I)
    resume = re.search(r"Then resume:  (.*)", report)[1]
    assert "Then resume: skillpurse exec --task t-500" in window

    site.home.run("task", "fund", "t-500", "--cost", "1")
    site.provider.requests.clear()
    site.provider.script = following([])
    assert ANSWER in site.home.run(*shlex.split(resume)[1:]).stdout
    first = main_requests(site)[0]
    assert [text in first for text in (PROMPT, "step-700", "step-701", "Go on")] == [True] * 4

    site.provider.requests.clear()
    other = site.home.run(*shlex.split(resume.replace("t-500", "other --cost 1"))[1:], code=2)
    assert ("has no" in other.stderr, site.provider.requests) == (True, [])
    assert b"step-700" not in b"".join(path.read_bytes() for path in site.home.store.parent.iterdir())


def test_claude_runs_from_one_command_with_no_policy(site):
    site.provider.script = following([CLIS["claude"].shell("echo made > made.txt")])
    ran = site.home.run("exec", "--cost", "2", "--", *CLIS["claude"].command)
    assert (ANSWER in ran.stdout, (site.work / "made.txt").read_text()) == (True, "made\n")
    task = re.search(r"created task (\S+)", ran.stderr)[1]
    assert site.home.ceilings(task)["steps"]["spent"] == len(site.provider.requests)
    assert all(request.model in ran.stderr for request in site.provider.requests)


def test_a_cli_that_a_script_starts_gets_its_profile(site, cli):
    site.approve(MODEL)
    site.commit_all()
    site.home.write("job.sh", shlex.join(cli.command))
    site.provider.script = following([cli.shell("echo made > made.txt")])
    assert ANSWER in site.exec("sh", "job.sh").stdout
    assert (site.work / "made.txt").read_text() == "made\n"
    assert site.home.ceilings("t")["steps"]["spent"] == len(site.provider.requests)


def test_in_its_own_window_it_stops_with_the_reason_and_resumes(site, cli):
    site.home.policy(MODEL + A_CENT_A_CALL)
    site.commit_all()
    program, takes_prompt = cli.command[0], {"opencode": ["--prompt"], "gemini": ["-i"]}.get(cli.command[0], [])
    site.provider.script = following(cli.shell(f"echo STEP-70{count} | tr A-Z a-z") for count in itertools.count())
    code, drawn = on_a_terminal(site.home, "exec", "--cost", "0.045", "--", program, *takes_prompt, PROMPT)
    window, _, report = drawn.partition(": incomplete, stopped by cost")
    assert (code, "Thenextcallneeds$0.01" in "".join(window.split())) == (124, True), drawn[-3000:]

    task = re.search(r"created task (\S+)", drawn)[1]
    site.home.run("task", "fund", task, "--cost", "0.03")
    site.provider.requests.clear()
    resume = shlex.split(re.search(r"Then resume:  (.*)", report)[1])
    # opencode and Gemini CLI don't add a flag's prompt to a resumed conversation, so there it is typed.
    words, cue = (resume[1:], b"ticket") if takes_prompt else ([*resume[1:], "Go on"], None)
    code, drawn = on_a_terminal(site.home, *words, cue=cue, keys=[b"Go on", b"\r"])
    assert (code, bool(main_requests(site))) == (124, True), drawn[-3000:]
    # The output of any earlier step, since Gemini CLI's own terminal sometimes loses that of a quick command.
    assert [text in main_requests(site)[0] for text in (PROMPT, "step-70", "Go on")] == [True] * 3


@pytest.mark.parametrize("trust_cache", [True, False], ids=["trust-cache", "worst-case"])
@pytest.mark.parametrize("program", ["claude", "codex"])
def test_the_share_of_two_dollars_that_a_cached_conversation_uses(home, program, trust_cache):
    """docs/performance.md gives the shares that this prints."""
    cli = CLIS[program]
    script = following(cli.shell(f"seq {count}00000 {count}99999 | head -c 6000") for count in itertools.count(1))
    with agent_site(home, caching=True) as site:
        site.provider.script = script
        home.policy(f"trust_cache = {str(trust_cache).lower()}\n")
        site.commit_all()
        ran = home.run("exec", "--task", "t", "--cost", "2", "--", *cli.command, code=124)
    spent = float(home.ceilings("t")["cost"]["spent"])
    print(f"{site.provider.requests[-1].model}: {len(site.provider.requests)} calls, {spent / 2:.1%} of the cap")
    assert "The next call needs $" in ran.stderr
    assert spent >= 1.90 if trust_cache else 1 < spent <= 2
