from job import MODEL, PROMPT, STREAM, SUB_AGENT, query
from pydantic_ai import Agent


async def research(goal: str) -> str:
    """Hand a question to a researcher."""
    return (await Agent(f"openai:{MODEL}", tools=[query]).run(goal)).output


async def watch(_, events):
    async for _ in events:
        pass


agent = Agent(f"openai:{MODEL}", tools=[query, research] if SUB_AGENT else [query])
print(agent.run_sync(PROMPT, event_stream_handler=watch if STREAM else None).output)
