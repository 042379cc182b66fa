"""How to reach a fabric. With keys in it, this is the content of a key file."""

from typing import Literal

from msgspec import Struct

Role = Literal["owner", "node", "viewer"]


class Identity(Struct, frozen=True):
    """Who holds a key. For a node's key, the name is the node's; without one it serves any."""

    role: Role
    name: str = ""


class KeyPair(Struct, frozen=True):
    public: str
    secret: str

    def __repr__(self) -> str:
        return f"KeyPair(public={self.public!r})"


class Contact(Struct, frozen=True, kw_only=True, omit_defaults=True):
    control: str
    """ROUTER: requests, acknowledgements, input."""
    ingest: str
    """PULL: output from the nodes."""
    feed: str
    """XPUB: output to the viewers."""
    server_key: str = ""
    keys: KeyPair | None = None

    @property
    def remote(self) -> bool:
        return self.control.startswith("tcp://")
