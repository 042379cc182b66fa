"""Building HTML so that text cannot become markup."""

import html
import re
from collections.abc import Callable

from stepwire.schemas.text import printable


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


def block(text: bytes) -> Html:
    return tag("pre", "\n".join(printable(line.expandtabs()) for line in text.rstrip(b"\n").split(b"\n")))
