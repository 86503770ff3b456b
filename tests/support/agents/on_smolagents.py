from job import MODEL, PROMPT, STREAM, SUB_AGENT, query
from smolagents import OpenAIModel, ToolCallingAgent, tool

settings = {"tools": [tool(query)], "model": OpenAIModel(MODEL), "stream_outputs": STREAM, "verbosity_level": -1}
researcher = ToolCallingAgent(name="research", description="Hand a question to a researcher.", **settings)
print(ToolCallingAgent(managed_agents=[researcher] if SUB_AGENT else None, **settings).run(PROMPT))
