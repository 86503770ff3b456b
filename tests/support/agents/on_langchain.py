from job import MODEL, PROMPT, STREAM, SUB_AGENT, query
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

model = ChatOpenAI(model=MODEL, streaming=STREAM)


def work(goal, tools):
    return create_agent(model, tools).invoke({"messages": [("user", goal)]})["messages"][-1].content


def research(goal: str) -> str:
    """Hand a question to a researcher."""
    return work(goal, [query])


print(work(PROMPT, [query, research] if SUB_AGENT else [query]))
