"""stepwire agent"""

import os
import sys
import time
from contextlib import suppress

import click
from xxhash import xxh3_64_hexdigest

from stepwire.daemons.host import keeper, processes
from stepwire.daemons.host.addresses import first_reachable
from stepwire.daemons.host.home import Home, host_name, make_runtime_folder, runtime_root
from stepwire.daemons.local.agent import Agent
from stepwire.fabric.journal.disk import read_file, remove_file, remove_folder, replace_file
from stepwire.fabric.net.keys import load_key_file, parse_key_text
from stepwire.schemas import limits
from stepwire.schemas.contact import Contact
from stepwire.schemas.errors import StepwireError, Unreachable
from stepwire.schemas.hostlist import check_node_name
from stepwire.srun.commands.click_support import PATH

_ANSWER_SECONDS = 20.0


class _Service:
    """An agent and its keeper. Their files are the only thing that the two share."""

    def __init__(self, contact: Contact, node: str, cpus: int, patience_seconds: float) -> None:
        assert contact.keys
        self.folder = f"{runtime_root()}/agent-{xxh3_64_hexdigest(contact.keys.public.encode())}"
        self._contact = contact
        self._node = node
        self._cpus = cpus
        self._patience_seconds = patience_seconds
        self._wanted = f"{self.folder}/wanted"
        self._failure = f"{self.folder}/failure"
        self._heard = f"{self.folder}/heard"
        make_runtime_folder(self.folder)
        self.lock = processes.try_lock(f"{self.folder}/keeper.lock")
        if self.lock is None:
            raise StepwireError(f"an agent with this key already runs on {host_name()}: stop it first")
        remove_file(self._failure)
        remove_file(self._heard)
        replace_file(self._wanted, b"")
        self._stamp()

    def keep(self) -> None:
        processes.reset_signals()
        processes.raise_file_limit()
        os.chdir("/")
        keeper.keep(self.folder, {"agent": self._serve}, self._is_wanted)
        failure = read_file(self._failure)
        if not (failure or os.path.exists(self._wanted)):
            remove_folder(self.folder)
        if failure:
            raise StepwireError(failure.decode(errors="replace"))

    def await_first_answer(self) -> None:
        deadline = time.monotonic() + _ANSWER_SECONDS
        while not os.path.exists(self._heard):
            if failure := read_file(self._failure):
                raise StepwireError(failure.decode(errors="replace"))
            if time.monotonic() > deadline or not os.path.exists(self._wanted):
                remove_file(self._wanted)
                raise Unreachable(f"the controller at {self._contact.control} does not take this agent")
            time.sleep(0.02)

    def _is_wanted(self) -> bool:
        try:
            return time.monotonic() - os.stat(self._wanted).st_mtime < self._patience_seconds
        except FileNotFoundError:
            return False

    def _serve(self) -> None:
        agent = Agent(
            self._contact, self._node, self._cpus, f"{self.folder}/steps", Home.local().root, self._is_wanted
        )
        agent.on_answer = self._answered
        try:
            if not agent.run():
                return
            if not os.path.exists(self._heard):
                raise StepwireError(f"the controller refused node {self._node}: is this key for that node?")
        except StepwireError as error:
            replace_file(self._failure, str(error).encode(errors="replace"))
        remove_file(self._wanted)

    def _answered(self) -> None:
        if not os.path.exists(self._heard):
            replace_file(self._heard, b"")
        self._stamp()

    def _stamp(self) -> None:
        """With the monotonic clock, which no change of the date can move."""
        with suppress(FileNotFoundError):
            os.utime(self._wanted, (time.monotonic(),) * 2)


@click.command()
@click.option(
    "--key",
    "key_file",
    required=True,
    type=PATH,
    metavar="FILE",
    help="From `stepwire key node`; - is stdin.",
)
@click.option("--node", help="The node's name, as in its key. Default: this host's.")
@click.option("--cpus", type=click.IntRange(1, limits.CPUS_PER_NODE), help="Default: all of this host's.")
@click.option("--detach", is_flag=True, help="Return once the controller has answered, and run on.")
def agent(key_file: str, node: str | None, cpus: int | None, detach: bool) -> None:
    """Run a node's agent in the foreground, until `stepwire down` or SIGTERM. Tasks survive a restart.

    It serves a fabric of `stepwire up --listen`. Jobs on Slurm need none.
    """
    node = node or host_name()
    check_node_name(node)
    if key_file == "-":
        contact = parse_key_text(sys.stdin.buffer.read(65536), "standard input")
    else:
        contact = load_key_file(key_file)
    cpus = cpus or len(os.sched_getaffinity(0))
    if not detach:
        _Service(contact, node, cpus, float("inf")).keep()
        return
    # The address that ssh came from is a good guess where the controller's name does not resolve.
    came_from = os.environ.get("SSH_CONNECTION", "").split()[:1]
    service = _Service(first_reachable(contact, came_from), node, cpus, limits.LINK_PATIENCE_SECONDS)

    def run_on() -> None:
        processes.log_to(f"{service.folder}/log")
        service.keep()

    processes.fork("keeper", run_on, keep=[service.lock or 0])
    service.await_first_answer()
