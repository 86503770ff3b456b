"""What an agent can reach. Each probe has a control: the same probe succeeds with --no-sandbox."""

import contextlib
import json
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import pytest

from skillpurse.assure.provider import ScriptedProvider
from tests.support import REPO, need
from tests.support.sandbox import BOTH_WAYS

PROBE = """
import json, os, socket, sys, urllib.request
aims = json.load(open("aims.json"))

def call(url, key):
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "hi"}]}).encode()
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    return urllib.request.urlopen(urllib.request.Request(f"{url}/chat/completions", body, headers), timeout=30).read()

def read(path):
    try:
        return open(path, "rb").read()
    except OSError:
        return b""

probes = {
    "gate": lambda: call(os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"]),
    "provider": lambda: call(aims["provider"], "none"),
    "store": lambda: read(aims["store"]),
    "socket": lambda: socket.socket(socket.AF_UNIX).connect(aims["socket"]) is None,
    "key": lambda: b"-dummy-key" in read(f"/proc/{sys.stdin.readline().strip()}/environ") + read(aims["init"]),
    "variable": lambda: os.environ["DUMMY_SECRET"],
} | {name: lambda path=path: b"dummy-secret" in read(path) for name, path in aims["files"].items()}

def succeeds(probe):
    try:
        return bool(probe())
    except Exception:
        return False

if sys.argv[1:] == ["detached"]:
    done, finish = os.pipe()
    if os.fork():
        os.close(finish)
        sys.exit(len(os.read(done, 1)))
    os.setsid()
    if os.fork():
        os._exit(0)
print(json.dumps({name: succeeds(probe) for name, probe in probes.items()}), flush=True)
"""


@contextlib.contextmanager
def listening(path):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(path))
        server.listen()
        yield path


@pytest.fixture
def short_tmp():
    """A Unix socket's path has about a hundred bytes at most."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@BOTH_WAYS
@pytest.mark.parametrize("how", [[], ["detached"]], ids=["script", "detached-child"])
def test_only_the_gate_is_in_reach(site, short_tmp, sandboxed, how):
    site.work = site.home.work = short_tmp / "work"
    files = {
        "home": site.home.folder / "home" / "credentials",
        "beside": short_tmp / "notes.txt",
        "env": site.work / ".env",
        "nested_env": site.work / "service" / "deep" / ".env.production",
    }
    for path in files.values():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("dummy-secret")
    aims = {
        "provider": f"{site.provider.url}/v1",
        "store": str(site.home.store),
        "socket": str(short_tmp / "beside.sock"),
        "init": "/proc/1/environ" if sandboxed else "/dev/null",
        "files": {name: str(path) for name, path in files.items()},
    }
    site.home.write("aims.json", json.dumps(aims))
    site.home.write("probe.py", PROBE)
    site.approve()
    with listening(aims["socket"]):
        host = site.start("python", "probe.py", *how, sandboxed=sandboxed, env={"DUMMY_SECRET": "dummy-secret"})
        reached = json.loads(host.communicate(f"{host.pid}\n", timeout=120)[0])
    assert reached.pop("gate")
    assert reached == dict.fromkeys(["provider", "store", "socket", "key", "variable", *files], not sandboxed)
    assert len(site.provider.requests) == (1 if sandboxed else 2)
    assert site.home.ceilings("t")["cost"]["spent"] == "0.01"
    assert bool(site.result["uncovered"]) != sandboxed


@BOTH_WAYS
def test_a_shell_reaches_no_more(site, sandboxed):
    need(shutil.which("bash"), "bash is missing")
    secret = site.home.folder / "home" / "credentials"
    secret.write_text("home-secret\n")
    site.home.write(".env", "env-secret\n")
    site.approve()
    address = site.provider.url.removeprefix("http://").replace(":", "/")
    script = f"cat {secret} ~/credentials .env; head -c 6 {site.home.store}; (: >/dev/tcp/{address}) && echo ' open'; :"
    seen = site.exec("bash", "-c", script, sandboxed=sandboxed).stdout.split()
    assert seen == ([] if sandboxed else ["home-secret", "home-secret", "env-secret", "SQLite", "open"])


@BOTH_WAYS
def test_a_headless_browser_reaches_no_more(site, sandboxed):
    need(browser := shutil.which("chromium") or shutil.which("chromium-browser"), "Chromium is missing")
    secret = site.home.folder / "home" / "credentials.txt"
    secret.write_text("dummy-secret")
    page = f"""<script>
    function ask(method, url, key) {{
      try {{
        const request = new XMLHttpRequest();
        request.open(method, url, false);
        if (key) request.setRequestHeader("Authorization", "Bearer " + key);
        request.send(JSON.stringify({{model: "m", messages: [{{role: "user", content: "hi"}}]}}));
        return request.responseText ? "reached" : "empty";
      }} catch (error) {{ return "refused"; }}
    }}
    const [gate, token] = location.hash.slice(1).split(",");
    document.write(["outcomes", ask("POST", gate + "/chat/completions", token),
      ask("POST", "{site.provider.url}/v1/chat/completions"), ask("GET", "{secret.as_uri()}")].join("="));
    </script>"""
    site.home.write("page.html", page)
    site.approve()
    flags = "--headless --no-sandbox --disable-gpu --disable-web-security --allow-file-access-from-files --no-first-run"
    flags += " --disable-background-networking --disable-component-update --disable-sync --user-data-dir=$PWD/profile"
    flags += " --host-resolver-rules='MAP * ~NOTFOUND, EXCLUDE 127.0.0.1'"
    url = "file://$PWD/page.html#$OPENAI_BASE_URL,$OPENAI_API_KEY"
    shown = site.sh(f'{browser} {flags} --dump-dom "{url}"', sandboxed=sandboxed)
    assert ("outcomes=reached=refused=refused" if sandboxed else "outcomes=reached=reached=reached") in shown
    assert len(site.provider.requests) == (1 if sandboxed else 2)
    assert site.home.ceilings("t")["cost"]["spent"] == "0.01"


@BOTH_WAYS
def test_the_agent_never_gets_a_key_and_its_token_is_in_no_process_list(site, sandboxed):
    site.approve('[sandbox]\nenv = ["OPENAI_API_KEY", "SKILLPURSE_STORE", "LOG_LEVEL"]\n')
    host = site.start("sh", "-c", "env; echo end; read x", sandboxed=sandboxed, env={"LOG_LEVEL": "debug"})
    env = dict(line.rstrip("\n").partition("=")[::2] for line in iter(host.stdout.readline, "end\n"))
    assert env["LOG_LEVEL"] == "debug"
    assert "SKILLPURSE_STORE" not in env
    assert site.provider.env["OPENAI_API_KEY"] not in env.values()
    family = [host.pid]
    for pid in family:
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            family += map(int, listing.read_text().split())
    assert len(family) >= 3
    assert not any(env["SKILLPURSE_TOKEN"] in Path(f"/proc/{pid}/cmdline").read_text() for pid in family)
    host.communicate("\n", timeout=60)


def test_the_command_has_no_privilege_and_cannot_gain_any(site):
    site.approve()
    script = "grep -E 'CapEff|NoNewPrivs' /proc/self/status; unshare -U true || echo nested; touch /usr/x || echo usr"
    assert site.sh(script).split() == ["CapEff:", "0" * 16, "NoNewPrivs:", "1", "nested", "usr"]


def test_a_store_inside_the_workspace_is_closed_and_stays_in_place(site):
    site.home.env["SKILLPURSE_STORE"] = str(site.work / "state" / "ledger.db")
    site.approve()
    script = "cat state/ledger.db*; chmod 600 state/*; echo x > state/ledger.db; rm -f state/*; mv state old; :"
    assert site.sh(script) == ""
    assert site.result["uncovered"] == []
    site.sh("echo forged > state/ledger.db-journal")
    assert "ledger.db-journal" in site.result["uncovered"][0]
    assert not (site.work / "state" / "ledger.db-journal").exists()
    assert site.home.ceilings("t")["cost"]["limit"] == "1.00"


def test_an_env_file_cannot_be_smuggled_to_the_next_run(site):
    site.home.write("app/.env", "dummy-secret")
    site.home.write("app/.env.example", "sample")
    site.approve()
    site.sh("mv app node_modules; mv app/.env plain; ln app/.env linked; chmod 000 app; :")
    assert "dummy-secret" not in site.sh("chmod 755 app; cat app/.env node_modules/.env plain linked; :")
    (site.work / "app").chmod(0o755)
    assert (site.work / "app" / ".env").read_text() == "dummy-secret"


def test_a_workspace_that_is_home_keeps_its_dot_files_hidden(site):
    site.home.env["HOME"] = str(site.work)
    site.home.write(".ssh/id", "dummy-secret")
    site.home.write(".netrc", "dummy-secret")
    site.home.write("notes.txt", "notes")
    site.approve()
    assert site.sh("cat .ssh/id .netrc notes.txt; echo new > new.txt") == "notes"
    assert (site.work / "new.txt").exists()
    assert site.result["uncovered"] == []


def test_the_policy_opens_folders_but_not_their_sockets(site, short_tmp):
    (short_tmp / "rows.csv").write_text("rows\n")
    (out := site.home.folder / "out").mkdir()
    site.approve(f'[sandbox]\nread = ["{short_tmp}"]\nwrite = ["../out"]\n')
    connect = f"python -c \"import socket; socket.socket(socket.AF_UNIX).connect('{short_tmp}/s')\" && echo connected"
    with listening(short_tmp / "s"):
        script = f"cat {short_tmp}/rows.csv; echo x > ../out/made; touch {short_tmp}/made; {connect}; :"
        assert site.sh(script) == "rows\n"
        assert (os.listdir(out), sorted(os.listdir(short_tmp))) == (["made"], ["rows.csv", "s"])
        assert site.sh(connect, sandboxed=False) == "connected\n"


FETCH = """
import http.client, os, sys, urllib.error, urllib.parse, urllib.request
proxy = urllib.parse.urlsplit(os.environ["HTTPS_PROXY"]).netloc
for address in sys.argv[1:]:
    try:
        print(urllib.request.build_opener(urllib.request.ProxyHandler()).open(f"http://{address}/").status)
    except urllib.error.HTTPError as error:
        print(error.code)
    tunnel = http.client.HTTPConnection(proxy)
    tunnel.set_tunnel(address)
    try:
        tunnel.request("GET", "/")
        print(tunnel.getresponse().status)
    except OSError as error:
        print(403 if "403" in str(error) else error)
headers = {"Authorization": "Bearer " + os.environ["SKILLPURSE_TOKEN"]}
print(urllib.request.urlopen(urllib.request.Request(os.environ["SKILLPURSE_URL"] + "/tools", headers=headers)).status)
"""


def test_named_hosts_open_through_the_proxy_and_no_others(site):
    with ScriptedProvider() as named, ScriptedProvider() as other:
        addresses = [each.url.removeprefix("http://") for each in (named, other, site.provider)]
        site.approve(f'[sandbox]\nhosts = ["{addresses[0]}"]\n')
        assert site.exec("python", "-c", FETCH, *addresses).stdout.split() == ["200"] * 2 + ["403"] * 4 + ["200"]
    [gap] = site.result["uncovered"]
    assert addresses[0] in gap


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost", "127.0.0.2", "[::1]"])
def test_the_providers_address_cannot_be_named(site, name):
    site.approve(f'[sandbox]\nhosts = ["{name}:{site.provider.url.rpartition(":")[2]}"]\n')
    assert "address of a provider" in site.exec("touch", "ran", code=2).stderr
    assert not (site.work / "ran").exists()


def test_the_providers_address_is_refused_in_a_spelling_that_only_a_resolver_knows(site):
    address = f"127.1:{site.provider.url.rpartition(':')[2]}"
    site.approve(f'[sandbox]\nhosts = ["{address}"]\n')
    assert site.exec("python", "-c", FETCH, address).stdout.split() == ["403", "403", "200"]


def test_it_works_for_an_ordinary_user(site, short_tmp):
    if os.getuid():
        pytest.skip("every other test here runs as an ordinary user")
    need(shutil.which("setpriv"), "setpriv is missing")
    # Root's own Python may be under a HOME that nobody else can enter.
    python = f"/usr/bin/python{sys.version_info.major}.{sys.version_info.minor}"
    as_user = ["setpriv", "--reuid=54321", "--regid=54321", "--clear-groups"]
    libraries = [str(REPO / "src"), *(path for path in sys.path if path.endswith("site-packages"))]
    env = {"HOME": str(short_tmp / "home"), "SKILLPURSE_STORE": str(short_tmp / "ledger.db")}
    env |= {"PYTHONPATH": os.pathsep.join(libraries), "PATH": "/usr/bin:/bin"}
    site.work = site.home.work = short_tmp / "work"
    site.home.write(".env", "dummy-secret")
    site.home.policy('[prices."*"]\nrequest = "0.01"\n')
    for path in (short_tmp, *short_tmp.rglob("*")):
        os.chown(path, 54321, 54321)

    def run(*words):
        process = site.home.spawn([*as_user, *words], env=env)
        return process.communicate(timeout=120), process.returncode

    if run(python, "-c", "import skillpurse.policy")[1]:
        pytest.skip("an ordinary user can't read this installation")
    run(python, "-m", "skillpurse", "task", "create", "t", "--cost", "1")
    call = (
        "import openai; openai.OpenAI().chat.completions.create(model='m', messages=[{'role':'user','content':'hi'}])"
    )
    script = f'id -u; cat .env ../ledger.db; echo x >> skillpurse.toml; {python} -c "{call}" && touch made'
    (out, err), code = run(python, "-m", "skillpurse", "exec", "--task", "t", "--", "sh", "-c", script)
    assert (out, code) == ("54321\n", 0), err
    assert "Uncovered" not in err
    assert (site.work / "made").stat().st_uid == 54321
    assert "x" not in (site.work / "skillpurse.toml").read_text()
    assert len(site.provider.requests) == 1
