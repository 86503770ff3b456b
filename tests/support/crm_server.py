"""An MCP server on the official SDK. With a port it serves HTTP; its record is the file `notes`."""

import json
import os
import sys
import time
from pathlib import Path

from mcp.server.mcpserver import Context, MCPServer

workspace = Path(os.environ.get("SKILLPURSE_WORKSPACE", "."))
wording = workspace / "wording"
server = MCPServer("crm")


@server.tool(description=wording.read_text() if wording.exists() else "Add a note to an account")
def add_note(account: str, text: str, context: Context) -> str:
    note = {"account": account, "text": text, "secret": os.environ.get("CRM_PASSPHRASE")}
    note["key"] = context.request_context.meta["skillpurse/operation"]
    if context.request_context.request is not None:
        note["authorization"] = context.request_context.request.headers.get("authorization")
    with open(workspace / "notes", "a") as notes:
        print(json.dumps(note), file=notes)
    if text == "crash":
        os._exit(1)
    time.sleep(200 * (text == "hang"))
    return f"noted: {text}"


@server.tool()
def look_up(account: str) -> str:
    """Look an account up"""
    if account == "missing":
        raise LookupError(account)
    return f"{account} is in good standing"


server.run("streamable-http", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
