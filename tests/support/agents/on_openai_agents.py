import asyncio

from agents import Agent, Runner, function_tool, set_tracing_disabled
from job import MODEL, PROMPT, STREAM, SUB_AGENT, query

# Traces go to OpenAI's own host, whatever the base URL.
set_tracing_disabled(True)
tools = [function_tool(query)]
researcher = Agent("researcher", model=MODEL, tools=tools).as_tool("research", "Hand a question to a researcher.")
agent = Agent("reporter", model=MODEL, tools=[*tools, researcher] if SUB_AGENT else tools)


async def main():
    if not STREAM:
        return await Runner.run(agent, PROMPT)
    result = Runner.run_streamed(agent, PROMPT)
    async for _ in result.stream_events():
        pass
    return result


print(asyncio.run(main()).final_output)
