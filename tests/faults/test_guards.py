"""Who may do what, on a fabric of the tests' own that listens on the loopback interface."""

import contextlib
import os
import random
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
import zmq
from msgspec.structs import replace

from stepwire.daemons.host.home import Home
from stepwire.daemons.host.settings import local_contact
from stepwire.fabric.net import sockets
from stepwire.fabric.net.client import REPLY, Client
from stepwire.fabric.net.keys import new_pair
from stepwire.schemas import limits, wire
from stepwire.schemas import messages as m
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.frames import Batch, Exit, Output
from stepwire.schemas.ids import StepKey
from stepwire.schemas.specs import FileRoute, JobSpec, LoggerSpec, Process, StepSpec
from tests.fabric.mutation import spoil_bytes, spoil_value
from tests.faults.curve_peer import CurvePeer, find_sodium
from tests.faults.rig import connected, contact_for, key_file
from tests.support import Fabric, need, wait_until

ARGUMENT, VARIABLE = "argument-51c7e", "variable-9d02a"
NOBODY = 65534


class Guarded:
    """A running step on n1 that prints whatever is typed, and whose command and environment are secret."""

    def __init__(self, fabric):
        self.fabric = fabric
        fabric.run("up", "--nodes", 1, "--listen", "127.0.0.1")
        with open(fabric.cwd / "out", "wb") as out:
            command = ("srun", "sh", "-c", f"echo up; exec cat # {ARGUMENT}")
            self.srun = fabric.start(*command, stdin=subprocess.PIPE, stdout=out, env={"TOKEN": VARIABLE})
        fabric.await_text("out")
        self.key = StepKey(*map(int, fabric.running_step().split(".")))
        self.runtime = Path(Home(str(fabric.home)).runtime)
        self.owner = Client(local_contact(str(self.runtime)))

    def dropped(self):
        return self.owner.call(m.GetStatus(), m.FabricStatus).dropped_messages

    @contextlib.contextmanager
    def drops(self, count=1):
        before = self.dropped()
        yield
        wait_until(lambda: self.dropped() >= before + count, what="the count of dropped messages")

    def forged_output(self):
        """Under each number that the source's next batch may have."""
        frames = [Output(0, 10**6, 1, memoryview(b"forged\n"))]
        return [wire.encode(Batch(self.key, 0, number, frames)) for number in range(1, 60)]

    def check_unharmed(self):
        before = self.fabric.read("out")
        assert set(before.split()) == {b"up"}
        self.srun.stdin.write(b"up\n")
        self.srun.stdin.flush()
        wait_until(lambda: self.fabric.read("out") == before + b"up\n", what="the step's echo")
        assert len(self.owner.call(m.ListJobs(), m.JobList).jobs) == 1


@pytest.fixture(scope="module")
def shared_step():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)  # the fabric must keep others out by itself
        os.mkdir(f"{folder}/home")
        os.chmod(f"{folder}/home", 0o755)
        with contextlib.closing(Fabric(folder)) as fabric:
            guarded = Guarded(fabric)
            with guarded.owner, guarded.srun.stdin:
                yield guarded


@pytest.fixture
def guarded(shared_step):
    yield shared_step
    shared_step.check_unharmed()


def owner_requests(key):
    return [
        m.Submit(1, JobSpec(name="intruder", kind="srun")),
        m.StartStep(2, key.job, StepSpec(name="intruder", process=Process(argv=(b"true",)), overlap=True)),
        m.StartRun(3, "run", "intruder", 1, 0),
        m.Cancel(4, key.job),
        m.Requeue(5, key.job),
        m.ReleaseJob(key.job, Exit()),
        m.AwaitJob(key.job),
        m.Steer(6, key, m.Order("terminate", 9)),
        m.InputChunk(key, 7, 0, memoryview(b"typed\n")),
        m.Hold(key, None),
        m.Forward(8, key.job, key.step, 0, LoggerSpec(stdout=FileRoute(pattern=b"/dev/null"))),
        m.LoggerReport(1, "failed"),
        m.Probe(key, 9, stacks=True),
        m.Shutdown(),
    ]


def node_requests(key):
    return [
        m.Attach(key, 0),
        m.InputReceipt(key, 0, 1, 0, closed=True),
        m.ProbeAnswer(key, 0, 1, []),
        m.ClaimFiles(key, 0, ["0" * 16], {"1" * 16: m.FileMark(1, 1)}),
        m.AgentReport("n1", "host", 1, 1, ended=[(key, "so I say")]),
    ]


def reading_requests(key):
    return [m.GetStatus(), m.ListJobs(), m.ListFolder(key.folder), m.ReadFile(f"{key.job}/job", 0, 9999)]


def check_refused(contact, requests, match):
    with Client(contact) as client:
        for request in requests:
            with pytest.raises(StepwireError, match=match):
                client.call(request, m.Message)


def test_without_a_key_no_socket_completes_a_handshake(guarded):
    contact = contact_for(guarded.fabric, "viewer", "unused")
    for kind, endpoint in (
        (zmq.DEALER, contact.control),
        (zmq.PUSH, contact.ingest),
        (zmq.SUB, contact.feed),
    ):
        with sockets.new_socket(kind) as plain:
            with plain.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED) as events:
                plain.connect(endpoint)
                assert events.poll(60_000)
                assert int.from_bytes(events.recv_multipart()[0][:2], "little") == zmq.EVENT_DISCONNECTED
                plain.disable_monitor()


def test_an_unknown_or_revoked_key_is_refused(guarded):
    revoked = contact_for(guarded.fabric, "viewer", "gone")
    guarded.fabric.run("key", "revoke", "viewer", "gone")
    for contact in (revoked, replace(revoked, keys=new_pair())):
        with guarded.drops():
            check_refused(contact, [m.Cancel(1, guarded.key.job)], "refused this key")
    env = {"STEPWIRE_KEY": key_file(guarded.fabric, "gone", revoked)}
    result = guarded.fabric.run("logs", guarded.key, env=env, check=False)
    assert result.returncode and not result.stdout and result.stderr.count(b"\n") == 1


@pytest.mark.parametrize(
    "role, kind, endpoint",
    [("viewer", zmq.PUSH, "ingest"), ("node", zmq.SUB, "feed")],
    ids=["push", "listen"],
)
def test_a_key_opens_only_the_sockets_of_its_role(guarded, role, kind, endpoint):
    contact = contact_for(guarded.fabric, role, "n2")
    socket, events = sockets.connect(kind, getattr(contact, endpoint), contact, monitor=True)
    with pytest.raises(StepwireError, match="refused this key"):
        wait_until(lambda: sockets.link_broke(events, endpoint) and False)
    sockets.close(socket, events)


def test_a_viewer_can_read_output_and_nothing_else(guarded):
    fabric, key = guarded.fabric, guarded.key
    contact = contact_for(fabric, "viewer", "guest")
    check_refused(contact, owner_requests(key) + node_requests(key), "viewer's key may not")
    secret = [
        "../keys/server",
        f"../steps/{key.job}.0@0",
        f"{key.job}/../../specs/{key.job}",
        "/etc/hostname",
    ]
    check_refused(contact, [m.ReadFile(path, 0, 99) for path in secret], "only job records and journals")
    check_refused(contact, [m.ListFolder(".."), m.ListFolder("/")], "only jobs and journals")
    env = {"STEPWIRE_KEY": key_file(fabric, "guest", contact)}
    assert fabric.out("logs", key, env=env).startswith("up\n")
    for command in (["srun", "true"], ["scancel", key.job]):
        result = fabric.run(*command, env=env, check=False)
        assert result.returncode and b"viewer's key may not" in result.stderr


def test_a_node_cannot_command_read_or_pose_as_another(guarded):
    contact, key = contact_for(guarded.fabric, "node", "n2"), guarded.key
    check_refused(contact, owner_requests(key) + reading_requests(key), "node's key may not")
    check_refused(contact, node_requests(key), "node.* only")
    with connected(zmq.PUSH, "ingest", contact) as push, guarded.drops(len(guarded.forged_output())):
        for message in guarded.forged_output():
            push.send(message)


@pytest.mark.parametrize("claim", [b"owner:", b"node:n1", b""])
def test_a_forged_user_id_changes_no_role(guarded, claim):
    need(find_sodium(), "libzmq uses no shared libsodium")
    with Client(contact_for(guarded.fabric, "node", "n1")) as real, pytest.raises(StepwireError):
        real.call(m.GetStatus(), m.Message)  # so that the fabric knows the identity that is claimed
    contact = contact_for(guarded.fabric, "node", "n2")
    with contextlib.closing(CurvePeer(contact, {b"User-Id": claim})) as peer:
        for request in (m.Cancel(1, guarded.key.job), m.Attach(guarded.key, 0)):
            assert "a node's key" in REPLY.decode(peer.ask(wire.encode(m.Request(1, request)))).body.text


def test_another_user_can_read_nothing(guarded):
    need(os.getuid() == 0, "acting as another user takes root")
    paths = [*guarded.fabric.home.rglob("*"), guarded.runtime, *guarded.runtime.rglob("*")]
    script = 'for path; do if [ -r "$path" ] || [ -w "$path" ]; then echo "$path"; fi; done'
    command = ["sh", "-c", script, "sh", guarded.fabric.home, *paths]
    found = subprocess.check_output(command, user=NOBODY, group=NOBODY, extra_groups=[], cwd="/", text=True)
    assert found.split() == [str(guarded.fabric.home)] and len(paths) > 15


def test_secrets_stay_out_of_ps_logs_and_what_viewers_read(guarded):
    fabric = guarded.fabric
    daemons = [psutil.Process(each["pid"]) for each in fabric.status()["daemons"]]
    files = [fabric.home / "daemons.log", *filter(Path.is_file, fabric.home.glob("jobs/**/*"))]
    public = (
        b"".join(path.read_bytes() for path in files) + str([each.cmdline() for each in daemons]).encode()
    )
    with Client(contact_for(fabric, "viewer", "curious")) as client:
        public += wire.pack([client.call(request, m.Message) for request in reading_requests(guarded.key)])
    keys = [(fabric.home / "keys" / name).read_bytes()[-40:] for name in ("server", "owner")]
    assert len(daemons) == 3 and len(files) >= 3
    assert not [secret for secret in (ARGUMENT.encode(), VARIABLE.encode(), *keys) if secret in public]


@pytest.mark.parametrize(
    "kind, endpoint, most",
    [(zmq.DEALER, "control", limits.REQUEST_BYTES), (zmq.PUSH, "ingest", limits.BATCH_BYTES)],
)
def test_bad_messages_are_dropped_and_counted(guarded, kind, endpoint, most):
    oversized = {
        "control": m.Request(1, m.ListFolder("1" * most)),
        "ingest": Batch(guarded.key, 0, 999, [Output(0, 0, 1, memoryview(bytes(most)))]),
    }[endpoint]
    unknown = wire.encode([1, {"type": "Unheard"}])
    bad = [
        b"",
        b"hello",
        b"SW\x09",
        wire.PREFIX,
        unknown,
        wire.PREFIX + b"\x91" * 10**5,
        wire.encode(oversized),
    ]
    with connected(kind, endpoint, guarded.owner.contact) as socket, guarded.drops(len(bad) + 1):
        for message in bad:
            socket.send(message)
        socket.send_multipart([b"two", b"parts"])


def test_spoilt_requests_crash_nothing(fabric):
    """With the owner's rights, so that each gets as far as its handler. The fixture reads the log."""
    target, rng = Guarded(fabric), random.Random(0)
    (controller,) = fabric.pids("controller")
    key = target.key
    # Left out: those that would write or run something, or end the fabric.
    harmless = [
        each for each in owner_requests(key) if not isinstance(each, m.Shutdown | m.Forward | m.StartStep)
    ]
    ending = [each for each in harmless if isinstance(each, m.Cancel | m.ReleaseJob | m.Steer | m.Hold)]
    first = (
        [each for each in harmless if each not in ending] + reading_requests(key) + node_requests(key)[:-1]
    )
    with target.owner, target.srun.stdin, connected(zmq.DEALER, "control", target.owner.contact) as socket:
        for requests in [first] * 40 + [harmless + node_requests(key)] * 20:
            for request in rng.choices(requests, k=40):
                packed = wire.pack(m.Request(0, request))
                socket.send(wire.PREFIX + rng.choice((spoil_bytes, spoil_value))(rng, packed))
            catch_up(socket)
        assert target.dropped() > 500
    assert fabric.pids("controller") == [controller]


def catch_up(socket):
    """Under an id that no spoilt request has."""
    socket.send(wire.encode(m.Request(token := sockets.new_token(), m.GetStatus())))
    while True:
        assert socket.poll(60_000)
        if REPLY.decode(socket.recv()).id == token:
            return
