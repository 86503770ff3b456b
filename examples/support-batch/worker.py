"""A worker that takes a task's ID, and does whatever is left of it."""

import json
import sys

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

import skillpurse

PROMPT = "Triage the open tickets"


def work(run: skillpurse.Run) -> str:
    model = OpenAIResponsesModel("gpt-6-luna", provider=OpenAIProvider(base_url=f"{run.url}/v1", api_key=run.token))
    agent = Agent(model, instructions="\n\n".join(skill.body for skill in run.skills))

    @agent.tool_plain
    def open_tickets() -> str:
        """List the open support tickets."""
        return run.call("open_tickets")

    @agent.tool_plain
    def send_reply(ticket: str, to: str, body: str) -> str:
        """Email the customer who opened a ticket."""
        try:
            receipt = run.call("send_reply", {"ticket": ticket, "to": to, "body": body})
        except (skillpurse.Denied, skillpurse.Unresolved) as refusal:
            return f"Not sent. {refusal.message}"
        return json.dumps({"receipt": receipt, "sent_earlier": receipt.replayed})

    return agent.run_sync(PROMPT).output


try:
    with skillpurse.Task(sys.argv[1]).run(prompt=PROMPT) as run:
        summary = work(run)
except skillpurse.SkillpurseError as error:
    print(f"{error.status}: {error}", file=sys.stderr)
    sys.exit(error.exit_code)
print(summary)
