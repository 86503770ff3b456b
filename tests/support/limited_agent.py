"""An agent on the framework that its first argument names. The second is JSON: limits, in that framework's words."""

import json
import sys
from typing import Literal

FRAMEWORK, LIMITS = sys.argv[1], json.loads(sys.argv[2])
MODEL, PROMPT = LIMITS.pop("model", "house-model"), "Find last month's report."


def query(database: str, sql: str) -> str:
    """Run SQL on a database.

    Args:
        database: The database's name.
        sql: The statement.
    """
    return "no rows"


def on_pydantic_ai():
    """Its tool has a strict schema, and a second call that fails it would end the run."""
    from decimal import Decimal
    from uuid import UUID

    from pydantic import BaseModel, Field
    from pydantic_ai import Agent, UsageLimits

    class Refund(BaseModel):
        ticket: str = Field(pattern=r"^[A-Z]{3}-\d{4}$")
        customer: UUID
        share: float = Field(gt=0, lt=1)
        currency: Literal["EUR", "USD"]

    def refund(order: Refund, reasons: set[str]) -> str:
        return "queued"

    limits = {name: Decimal(value) if isinstance(value, str) else value for name, value in LIMITS.items()}
    return Agent(f"openai:{MODEL}", tools=[refund]).run_sync(PROMPT, usage_limits=UsageLimits(**limits)).output


def on_openai_agents():
    from agents import Agent, Runner, function_tool

    return Runner.run_sync(Agent("reporter", model=MODEL, tools=[function_tool(query)]), PROMPT, **LIMITS).final_output


def on_langchain():
    from langchain.agents import create_agent, middleware
    from langchain_openai import ChatOpenAI

    guards = [getattr(middleware, name)(**LIMITS.pop(name)) for name in list(LIMITS) if name.endswith("Middleware")]
    agent = create_agent(ChatOpenAI(model=MODEL), [query], middleware=guards)
    return agent.invoke({"messages": [("user", PROMPT)]}, LIMITS)["messages"][-1].content


def on_smolagents():
    import smolagents

    kind = getattr(smolagents, LIMITS.pop("kind", "ToolCallingAgent"))
    return kind([smolagents.tool(query)], smolagents.OpenAIModel(MODEL), **LIMITS).run(PROMPT)


print(globals()[f"on_{FRAMEWORK}"]())
