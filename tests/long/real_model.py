"""A real model and a real skill, by `run` and then by `exec`:  python -m tests.long.real_model [SKILL]

The model is SmolLM2-135M-Instruct on llama.cpp's server. The first run installs that from conda-forge, unless
llama-server is on the PATH, and converts the model; both stay in the user's cache folder. It fails unless the ledger's
tokens are those that the server's own metrics count.
"""

import argparse
import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from skillpurse.folders import cache_folder
from tests.support import SHARED, Home, free_port, wait_until

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = cache_folder().with_name("skillpurse-dev")
DEFAULT_SKILL = SHARED / "data/skills/mattpocock+skills/resolving-merge-conflicts"
POLICY = """
model = "openai-chat:smollm2"
max_output = 2048
[prices.smollm2]
input = "1.00"
output = "4.00"
"""
PROMPT = "In one sentence, what does the skill tell you to do first?"
# An agent on the official SDKs. It reads the skill that it is offered, and asks in each way that the server speaks.
AGENT = """
import os, pathlib, sys
import anthropic, openai

[skill] = [path.read_text() for path in pathlib.Path(os.environ["SKILLPURSE_SKILLS"]).glob("*/SKILL.md")]
question = [{"role": "user", "content": sys.argv[1]}]
chat = dict(model="smollm2", max_tokens=40, messages=[{"role": "system", "content": skill}, *question])
responses = dict(model="smollm2", max_output_tokens=40, instructions=skill, input=sys.argv[1])
messages = dict(model="smollm2", max_tokens=40, system=skill, messages=question)
gpt, claude = openai.OpenAI(), anthropic.Anthropic()

def say(way, *pieces):
    print(f"{way + ':':20}", repr("".join(filter(None, pieces))))

say("Chat", gpt.chat.completions.create(**chat).choices[0].message.content)
say("Chat, streamed", *(chunk.choices[0].delta.content for chunk in gpt.chat.completions.create(**chat, stream=True)))
say("Responses", gpt.responses.create(**responses).output_text)
say("Responses, streamed", *(getattr(event, "delta", "") for event in gpt.responses.create(**responses, stream=True)))
say("Messages", claude.messages.create(**messages).content[0].text)
with claude.messages.stream(**messages) as stream:
    say("Messages, streamed", *stream.text_stream)
"""


def llama_server():
    own = CACHE / "llama.cpp" / "bin" / "llama-server"
    if found := shutil.which(own) or shutil.which(own.name):
        return found
    if not shutil.which("micromamba"):
        sys.exit("This needs llama-server on the PATH, or micromamba to install it from conda-forge.")
    channel = ("--override-channels", "--channel", "conda-forge")
    subprocess.run(["micromamba", "create", "--yes", "--prefix", own.parents[1], *channel, "llama.cpp"], check=True)
    return own


def model_file():
    model = CACHE / f"{REPOSITORY.partition('/')[2]}.gguf"
    if not model.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            python, converted = Path(folder, "bin", "python"), Path(folder, model.name)
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            subprocess.run([python, "-m", "pip", "install", "--quiet", "gguf", "huggingface_hub"], check=True)
            subprocess.run([python, Path(__file__).with_name("gguf_from_llama.py"), REPOSITORY, converted], check=True)
            converted.rename(model)
    return model


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as answer:
        return answer.read().decode()


def start_server(home):
    port, log = free_port(), home.folder / "llama.log"
    # The metrics leave out the tokens that the prompt cache saves, so the cache is off.
    options = ("--ctx-size", 8192, "--parallel", 1, "--temp", 0, "--metrics", "--no-cache-prompt", "--offline")
    command = [llama_server(), "--model", model_file(), "--host", "127.0.0.1", "--port", port, *options]
    with log.open("w") as output:
        server = home.spawn(command, stdout=output, stderr=output)

    def ready():
        if server.poll() is not None:
            sys.exit(f"llama-server ended:\n{log.read_text()}")
        with contextlib.suppress(OSError):
            return get(f"http://127.0.0.1:{port}/health")

    wait_until(ready, 300)
    return f"http://127.0.0.1:{port}"


def counted_by(url):
    """The tokens that the server has read and written since it started."""
    metrics = dict(re.findall(r"^llamacpp:(\w+) (\S+)$", get(f"{url}/metrics"), re.MULTILINE))
    return int(float(metrics["prompt_tokens_total"])), int(float(metrics["tokens_predicted_total"]))


def check(home, skill):
    shutil.copytree(skill, home.work / ".agents" / "skills" / skill.name)
    home.policy(POLICY)
    home.write("agent.py", AGENT)
    home.run("skills", "lock", "--yes")
    [name] = (row["name"] for row in home.json("skills", "list")["skills"])
    home.run("task", "create", "real", "--cost", "0.25")
    url = start_server(home)
    provider = {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url}
    result_file, agreed = home.folder / "result.json", True
    for verb, *words in (("run", PROMPT), ("exec", "--", "python", "agent.py", PROMPT)):
        print(f"\n$ skillpurse {verb} --task real --skill {name} …", flush=True)
        options = ("--task", "real", "--skill", name, "--result", result_file)
        code = home.start(verb, *options, *words, env=provider, stdout=None, stderr=None).wait()
        loaded = [row["name"] for row in json.loads(result_file.read_text())["skills"]]
        (read, wrote), ceilings = counted_by(url), home.ceilings("real")
        tokens, cost = ceilings["tokens"]["spent"], ceilings["cost"]["spent"]
        print(f"exit {code}. The server has counted {read:,} in + {wrote:,} out = {read + wrote:,} tokens.")
        print(f"The ledger has {tokens:,} tokens and ${cost}.")
        # At $1 and $4 a million, the cost shows whether input and output were told apart.
        agreed &= (code, loaded, tokens, round(float(cost) * 10**6)) == (0, [name], read + wrote, read + 4 * wrote)
    print("\nThe ledger equals the server's counts." if agreed else "\nFAILED: a run failed, or the counts differ.")
    return agreed


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("skill", nargs="?", type=Path, default=DEFAULT_SKILL, help="a folder with a SKILL.md")
    skill = parser.parse_args().skill.resolve()
    if not (skill / "SKILL.md").is_file():
        parser.error(f"{skill} has no SKILL.md. Name a skill's folder:  make real-model SKILL=FOLDER")
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Home(Path(folder))) as home:
        return 0 if check(home, skill) else 1


if __name__ == "__main__":
    sys.exit(main())
