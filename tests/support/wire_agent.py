"""An agent with no SDK, so that it starts at once. Its arguments are steps, which it takes whatever happens.

chat          one model call        tool=NAME=JSON   a call to a host tool
child         one, by a child       wait=FILE        until that file exists
"""

import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request


def post(path, body):
    headers = {"authorization": f"Bearer {os.environ['SKILLPURSE_TOKEN']}", "content-type": "application/json"}
    try:
        with urllib.request.urlopen(
            urllib.request.Request(os.environ["SKILLPURSE_URL"] + path, body.encode(), headers)
        ):
            print(200, flush=True)
    except urllib.error.HTTPError as error:
        print(error.code, json.load(error)["error"].get("code"), flush=True)


for step in sys.argv[1:]:
    match step.split("=", 2):
        case ["chat"]:
            post("/v1/chat/completions", '{"model": "six-cents", "messages": [{"role": "user", "content": "Go."}]}')
        case ["child"]:
            subprocess.run([sys.executable, "-S", __file__, "chat"], check=True)
        case ["tool", name, arguments]:
            post(f"/tools/{name}", arguments)
        case ["wait", path]:
            print("waiting", flush=True)
            while not os.path.exists(path):
                time.sleep(0.02)
