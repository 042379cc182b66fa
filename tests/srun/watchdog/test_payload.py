"""What a hook gets, and the recipes in examples/notify, against servers of our own."""

import email
import email.policy
import html
import http.server
import json
import os
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager

import psutil
import pytest

from stepwire.srun.alarms.payload import Occasion, explain, payload
from stepwire.srun.alarms.shortening import PAYLOAD_BYTES
from stepwire.srun.reading.targets import resolve
from tests.support import REPO, clean_environment, wait_until

RECIPES = REPO / "examples/notify"
TITLE = "job 7 (é =?utf-8?q?x=0ABcc:_a@b.example?= <!channel>) has failed"
TEXT = f"{TITLE}\n.\n~!touch x\nBcc: a@b.example\n*a* & <https://example.org|b> @here 🔥"
DIRECT = {"no_proxy": "*"}
SECRET = "tulip2424tulip"


@pytest.mark.parametrize("letter", ["🔥", "\x01"])
def test_thousands_of_ranks_with_huge_lines_fit_and_keep_every_key(inside, letter):
    def told(ranks):
        lines = [
            f"{rank:4}: ValueError: {letter * (3000 if rank >= ranks - 40 else 3)}\n" for rank in range(ranks)
        ]
        steps = [f"{rank:4}: step {step}\n" for step in range(3) for rank in range(ranks)]
        (inside.cwd / "log").write_text("".join(steps + lines))
        return payload(Occasion(event="failure", id="7"), explain(resolve("./log")))

    small, large = told(1), told(3000)
    assert large["shortened"] and large.keys() == small.keys()
    assert len(json.dumps(large)) < PAYLOAD_BYTES and len(large["text"].encode()) < 2000
    for key in ("ranks", "groups", "steps"):
        assert large[key][0].keys() == small[key][0].keys()
    assert large["ranks"][0]["rank"] in large["verdict"]["ranks"] and "ValueError" in large["text"]


def test_secrets_in_paths_and_names_reach_no_hook(fabric):
    folder = fabric.cwd / f"run-{SECRET}"
    folder.mkdir()
    (folder / f"{SECRET}.py").write_text(
        "import os, time\n"
        f"with open(os.path.join(os.path.dirname(__file__), '{SECRET}' * 12), 'w', 1) as file:\n"
        "    while not os.path.exists('go'): print(time.monotonic_ns(), 'rows', file=file); time.sleep(0.2)\n"
        "time.sleep(600)\n"
    )
    script = f"srun -o {folder}/log {sys.executable} {folder}/{SECRET}.py"
    options = [f"-J{'n' * 30}-{SECRET}", "--hang-after=2", "--notify=cat >>payload", "--wrap", script]
    fabric.run("sbatch", *options, env={"DATA_TOKEN": SECRET})
    saving = wait_until(
        lambda: (
            b"and writes" in (said := fabric.run("wait", "--json", "--timeout=0", check=False).stdout)
            and said
        )
    )
    fabric.touch("go")
    hung = fabric.await_text("payload", b"}\n")
    assert b"run-" + b"*" * len(SECRET) in hung and json.loads(hung)["name"].endswith("-" + "*" * len(SECRET))
    assert b"tul" not in hung + saving and b"2424" not in hung + saving


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    with server:
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


@pytest.fixture
def web():
    """Its address, and the requests that it has had. Paths that start with a status get that."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            commands = [" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])]
            requests.append((self.path, self.headers, body, commands))
            self.send_response(int(self.path[1:4]) if self.path[1:4].isdigit() else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def do_GET(self):
            self.send_response(200)
            self.end_headers()

        def log_message(self, *words):
            pass

    with serving(http.server.HTTPServer(("127.0.0.1", 0), Handler)) as address:
        yield f"http://{address}", requests


def recipe(name, *words, **variables):
    event = json.dumps({"event": "end", "state": "FAILED", "text": TEXT}).encode()
    env = clean_environment() | DIRECT | variables
    command = [sys.executable, "-I", RECIPES / name, *words]
    return subprocess.run(command, input=event, capture_output=True, env=env, timeout=60)


def test_slack_gets_no_markup_and_no_mention(web, tmp_path):
    (tmp_path / "hook").write_text(f"\ufeff{web[0]}/services/T/B/{SECRET}\r\n\r\n")
    assert recipe("slack.py", tmp_path / "hook").returncode == 0
    ((path, headers, body, _),) = web[1]
    assert (path, headers["Content-Type"]) == (f"/services/T/B/{SECRET}", "application/json")
    assert body["mrkdwn"] is False and not any(each in body["text"] for each in ("<", ">", "@here"))
    assert html.unescape(body["text"]).replace("\N{WORD JOINER}", "") == TEXT


def test_ntfy_gets_the_jobs_words_in_its_body_alone(web, tmp_path):
    (tmp_path / "topic").write_text(f"{web[0]}/{SECRET}\r\ntk_abc\r\n")
    assert recipe("ntfy.py", tmp_path / "topic").returncode == 0
    ((path, headers, body, _),) = web[1]
    assert (path, headers["Authorization"]) == ("/", "Bearer tk_abc") and "job 7" not in str(headers)
    assert body == {"topic": SECRET, "title": TITLE, "message": TEXT.partition("\n")[2], "priority": 4}


@pytest.mark.parametrize("name", ["slack.py", "ntfy.py"])
def test_a_recipe_that_fails_says_so_without_its_secret(web, tmp_path, name):
    for url in (f"{web[0]}/403/{SECRET}", f"{web[0]}/302/{SECRET}", SECRET, f"{web[0]}/a {SECRET} b", ""):
        (tmp_path / "file").write_text(url)
        done = recipe(name, tmp_path / "file")
        assert done.returncode == 1 and done.stderr.count(b"\n") == 1 and b"tulip" not in done.stderr


def check_mail(data):
    message = email.message_from_bytes(data, policy=email.policy.default)
    assert (message["Subject"], message["To"], message["Bcc"]) == (TITLE, "me@example.org", None)
    assert message.get_content_type() == "text/plain" and message.get_content() == TEXT + "\n"


def test_mail_goes_through_sendmail(tmp_path):
    (tmp_path / "sendmail").write_text(f'#!/bin/sh\necho "$@" >{tmp_path}/words; /bin/cat >{tmp_path}/mail\n')
    (tmp_path / "sendmail").chmod(0o755)
    assert recipe("mail.py", "me@example.org", PATH=str(tmp_path)).returncode == 0
    assert (tmp_path / "words").read_text() == "-oi -- me@example.org\n"
    check_mail((tmp_path / "mail").read_bytes())


def test_mail_goes_through_a_relay():
    said, mails = [], []

    class Relay(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"220 ready\r\n")
            for line in map(bytes.lower, self.rfile):
                said.append(line)
                if line == b"data\r\n":
                    self.wfile.write(b"354 go on\r\n")
                    mails.append(b"".join(iter(self.rfile.readline, b".\r\n")))
                self.wfile.write(b"221 bye\r\n" if line == b"quit\r\n" else b"250 ok\r\n")

    with serving(socketserver.TCPServer(("127.0.0.1", 0), Relay)) as address:
        assert recipe("mail.py", "me@example.org", address).returncode == 0
    assert [line for line in said if line.startswith(b"rcpt")] == [b"rcpt to:<me@example.org>\r\n"]
    check_mail(*mails)


def test_a_jobs_hooks_leave_their_passwords_in_no_journal_and_no_command_line(fabric, web):
    secret = f"tulip{os.urandom(6).hex()}"  # other tests have SECRET in their commands
    (fabric.cwd / "slack").write_text(f"{web[0]}/403/{secret}")
    (fabric.cwd / "ntfy").write_text(f"{web[0]}/{secret}\ntk_{secret}")
    hook = f"tee event | python {RECIPES}/ntfy.py ntfy; python {RECIPES}/slack.py slack <event"
    task = "[ $SLURM_PROCID = 1 ] && echo ValueError: bad batch >&2 && exit 3; exec sleep 600"
    fabric.run("sbatch", "-n2", "-oout", f"--notify={hook}", "--wrap", f"srun sh -c '{task}'", env=DIRECT)
    fabric.await_text("out", b"Slack has answered 403")
    pushed, posted = web[1]
    assert "bad batch" in pushed[2]["message"] and "bad batch" in posted[2]["text"]
    for name, commands in (("ntfy.py", pushed[3]), ("slack.py", posted[3])):
        assert any(name in each for each in commands) and not any(secret in each for each in commands)
    stored = [each for each in fabric.home.rglob("*") if each.is_file()]
    assert not any(secret.encode() in each.read_bytes() for each in [*stored, fabric.cwd / "out"])
