"""Journals for viewers that cannot see the files. No read, however slow or large, holds up the hub's loop."""

import re
from collections.abc import Callable
from functools import partial

from stepwire.daemons.host.background import Background
from stepwire.daemons.hub.dispatch import VIEWERS, Call, Dispatcher
from stepwire.fabric.journal.disk import Files
from stepwire.fabric.net.server import Server
from stepwire.schemas import limits, wire
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.messages import FileData, FolderList, FromHub, ListFolder, ReadFile, Refusal, Reply
from stepwire.schemas.runs import RUN_FILE
from stepwire.schemas.text import printable

_STEP_FOLDER = r"[0-9]{1,19}/(?:batch|[0-9]{1,10})@[0-9]{1,10}"
_LISTABLE = re.compile(rf"|[0-9]{{1,19}}|{_STEP_FOLDER}")
_READABLE = re.compile(rf"[0-9]{{1,19}}/job|{_STEP_FOLDER}/[0-9a-f]{{16}}\.seg")
_RUN = re.compile(rf"[0-9]{{1,19}}/{RUN_FILE}")


class FileServer:
    def __init__(self, files: Files, server: Server, dispatcher: Dispatcher) -> None:
        """`files` is used on another thread."""
        self._files = files
        self._server = server
        self._pending: set[tuple[bytes, int]] = set()
        self._background = Background(1)
        self.readers = {self._background.fd: self._background.collect}
        dispatcher.on(ListFolder, self._list_folder, VIEWERS)
        dispatcher.on(ReadFile, self._read_file, VIEWERS)

    def _list_folder(self, call: Call, request: ListFolder) -> None:
        if not _LISTABLE.fullmatch(request.path):
            raise StepwireError("only jobs and journals can be listed")
        self._queue(call, lambda: FolderList(list(filter(str.isascii, self._files.names(request.path)))))

    def _read_file(self, call: Call, request: ReadFile) -> None:
        is_own_run = call.peer.identity.role == "owner" and _RUN.fullmatch(request.path)
        if not (is_own_run or _READABLE.fullmatch(request.path)):
            raise StepwireError("only job records and journals can be read")
        self._queue(call, lambda: FileData(self._files.read(request.path, request.offset, request.size)))

    def _queue(self, call: Call, answer: Callable[[], FromHub]) -> None:
        """A request that finds no room is repeated by its client."""
        asker = call.peer.route, call.request.id
        if asker not in self._pending and len(self._pending) < limits.WAITING_REQUESTS:
            self._pending.add(asker)
            self._background.submit(partial(self._answer, asker, answer))

    def _answer(self, asker: tuple[bytes, int], answer: Callable[[], FromHub]) -> Callable[[], None]:
        try:
            body = answer()
        except (StepwireError, MemoryError) as error:
            body = Refusal(printable(str(error) or "the collector is out of memory"))
        return partial(self._send, asker, wire.encode(Reply(asker[1], body)))

    def _send(self, asker: tuple[bytes, int], message: bytearray) -> None:
        self._pending.remove(asker)
        self._server.send(asker[0], message)
