"""Building HTML so that text cannot become markup."""

import html
import re
from collections.abc import Callable, Iterable

from stepwire.schemas.text import clip, printable

LINE_CHARACTERS = 600
_PLAIN = b"\n" + bytes(range(32, 127))


class Html(str):
    """Markup of our own. Any other string is text."""


def tag(name: str, *content: str, **attributes: object) -> Html:
    """`name` may end in classes, as in `p.faint`. In an attribute's name, _ stands for -."""
    name, *classes = name.split(".")
    if any(classes):
        attributes["class"] = " ".join(filter(None, classes))
    opening = "".join(
        f' {key.replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    inner = "".join(each if isinstance(each, Html) else html.escape(each, quote=False) for each in content)
    return Html(f"<{name}{opening}>{inner}</{name}>")


def masked(markup: Html, mask: Callable[[str], str]) -> Html:
    """With `mask` applied to each piece of text between the tags."""

    def replace(match: re.Match[str]) -> str:
        return html.escape(mask(html.unescape(match[0])), quote=False)

    return Html(re.sub(r"(?<=>)[^<]{4,}", replace, markup))


def items(lines: Iterable[str]) -> Html:
    entries = [tag("li", clip(printable(line), LINE_CHARACTERS)) for line in lines]
    return tag("ul", *entries) if entries else Html()


def lines_of(data: bytes) -> str:
    """Printable, with their line ends."""
    if not data.translate(None, _PLAIN):
        return data.decode()
    return "\n".join(printable(line.expandtabs()) for line in data.split(b"\n"))
