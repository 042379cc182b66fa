"""Answering requests: who may ask what, requests that must wait, and requests that come twice."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

from msgspec import Struct

from stepwire.fabric.net.server import Peer, Server
from stepwire.schemas import limits
from stepwire.schemas.errors import NotFound, StepwireError
from stepwire.schemas.messages import FromHub, Refusal, Request, Waiting
from stepwire.schemas.text import printable

M = TypeVar("M")
OWNER = frozenset({"owner"})
NODES = frozenset({"owner", "node"})
VIEWERS = frozenset({"owner", "viewer"})
_FORGET_SECONDS = 5.0
_KEPT_ANSWERS = 1024


class Call(Struct):
    peer: Peer
    request: Request
    age_seconds: float = 0
    """Since the client last repeated it."""
    memo: int | None = None
    """For a handler to keep while the call waits."""


class Dispatcher:
    """A handler that returns Waiting is called again after each `wake`, for as long as the client asks."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._handlers: dict[type, tuple[Callable[[Call, Any], FromHub | None], Collection[str], bool]] = {}
        self._waiting: dict[tuple[bytes, int], Call] = {}
        self._answers: dict[int, FromHub] = {}
        self._woken = False

    def on(
        self,
        kind: type[M],
        handler: Callable[[Call, M], FromHub | None],
        roles: Collection[str] = OWNER,
        *,
        once: bool = False,
    ) -> None:
        """With `once`, a repeat of the message's token gets the first answer again."""
        self._handlers[kind] = handler, roles, once

    def handle(self, peer: Peer, request: Request) -> None:
        call = self._waiting.get((peer.route, request.id)) or Call(peer, request)
        call.age_seconds = 0
        answer = self._answer(call)
        if isinstance(answer, Waiting):
            if len(self._waiting) < limits.WAITING_REQUESTS:  # beyond that, repeats do the polling
                self._waiting[peer.route, request.id] = call
        else:
            self._waiting.pop((peer.route, request.id), None)
        if answer is not None and (request.id or isinstance(answer, Refusal)):
            self._server.reply(peer.route, request.id, answer)

    def tell(self, peer: Peer, message: FromHub) -> None:
        self._server.reply(peer.route, 0, message)

    def wake(self) -> None:
        self._woken = True

    def retry(self) -> None:
        while self._woken:
            self._woken = False
            for key, call in list(self._waiting.items()):
                answer = self._answer(call)
                if answer is not None and not isinstance(answer, Waiting):
                    del self._waiting[key]
                    self._server.reply(*key, answer)

    def tick(self, seconds: float) -> None:
        for key, call in list(self._waiting.items()):
            call.age_seconds += seconds
            if call.age_seconds > _FORGET_SECONDS:
                del self._waiting[key]

    def _answer(self, call: Call) -> FromHub | None:
        message, role = call.request.body, call.peer.identity.role
        name = type(message).__name__
        handler, roles, once = self._handlers.get(type(message), (None, OWNER, False))
        if handler is None or role not in roles:
            self._server.dropped += 1
            if role in roles:
                return Refusal(f"this collector does not serve {name}")
            return Refusal(f"a {role}'s key may not do this ({name}): only the fabric's owner can")
        token = getattr(message, "token", 0) if once else 0
        if token in self._answers:
            return self._answers[token]
        try:
            answer = handler(call, message)
        except StepwireError as error:
            return Refusal(printable(str(error)), isinstance(error, NotFound))
        except OSError as error:
            return Refusal(
                f"the fabric cannot store its state: {printable(error.strerror or str(error))}; "
                "make room in STEPWIRE_HOME, or set it to a writable folder"
            )
        if token and answer is not None and not isinstance(answer, Waiting):
            self._answers[token] = answer
            if len(self._answers) > _KEPT_ANSWERS:
                del self._answers[next(iter(self._answers))]
        return answer
