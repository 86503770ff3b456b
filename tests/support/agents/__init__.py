"""Small agents on the official SDKs and on four frameworks. None knows of skillpurse.

Each is a program that finds its provider as its library does, asks the model "house-model" for a report, and has one
tool of its own, ``query(database, sql)``, which always fails and prints a line that starts with ``query:`` on stderr.
``--stream`` streams its calls. ``--sub-agent`` gives the frameworks' agents a tool that starts a child agent.
"""

import sys
from pathlib import Path

FOLDER = Path(__file__).parent
SDKS = ("openai_sdk", "anthropic_sdk", "google_sdk")
FRAMEWORKS = ("pydantic_ai", "openai_agents", "langchain", "smolagents")


def agent_command(name, *flags):
    return [sys.executable, str(FOLDER / f"on_{name}.py"), *flags]
