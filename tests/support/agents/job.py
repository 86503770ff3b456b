"""What every agent here is asked to do, and the tool that it has."""

import sys

MODEL = "house-model"
PROMPT = "Find last month's report."
STREAM = "--stream" in sys.argv
SUB_AGENT = "--sub-agent" in sys.argv
SCHEMA = {
    "type": "object",
    "properties": {"database": {"type": "string"}, "sql": {"type": "string"}},
    "required": ["database", "sql"],
}


def query(database: str, sql: str) -> str:
    """Run SQL on a database.

    Args:
        database: The database's name.
        sql: The statement.
    """
    print(f"query: {database}", file=sys.stderr, flush=True)
    return "Error: the connection timed out."
