"""Rows of the screen, and what a click on them does."""

from collections.abc import Callable, Iterable
from functools import partial

from rich.segment import Segment
from rich.style import Style
from textual.strip import Strip

from stepwire.srun.dashboard import theme
from stepwire.srun.dashboard.layout import Box

Words = tuple[str, Style | None]


def strip(*words: Words) -> Strip:
    return Strip([Segment(text, style) for text, style in words if text])


def fit(row: Strip, width: int) -> Strip:
    """Padded or cut to exactly this width."""
    if row.cell_length > width > 0:
        return Strip.join([row.crop(0, width - 1), strip(("…", theme.FAINT))])
    return row.adjust_cell_length(max(0, width), Style())


def spread(left: Strip, right: Strip, width: int) -> Strip:
    """The right part is left out if there is no room for both."""
    if left.cell_length + right.cell_length > width:
        return fit(left, width)
    return Strip.join([fit(left, width - right.cell_length), right])


class Sheet:
    """One picture of the whole screen, filled from the top."""

    def __init__(self, width: int, height: int) -> None:
        self.width = width
        self.height = height
        self.rows: list[Strip] = []
        self._zones: list[tuple[Box, Callable[[], None]]] = []

    def add(self, row: Strip, style: Style | None = None, on_click: Callable[[], None] | None = None) -> None:
        if on_click:
            self.on_click(Box(0, len(self.rows), self.width, 1), on_click)
        row = fit(row, self.width)
        self.rows.append(row.apply_style(style) if style else row)

    def fill(self, height: int) -> None:
        """Makes it exactly so many rows."""
        self.rows = (self.rows + [fit(strip(), self.width)] * height)[: max(0, height)]

    def add_keys(self, keys: Iterable[tuple[str, str, str]], press: Callable[[str], None]) -> None:
        """A row of keys, each with its name on screen and its meaning. The last two are always shown."""
        shown = [
            (key, strip((f" {name}", theme.ACCENT), (f" {meaning} ", None))) for key, name, meaning in keys
        ]
        while len(shown) > 2 and sum(words.cell_length for _, words in shown) > self.width:
            del shown[-3]
        x = 0
        for key, words in shown:
            self.on_click(Box(x, len(self.rows), words.cell_length, 1), partial(press, key))
            x += words.cell_length
        self.add(Strip.join(words for _, words in shown), theme.BAR)

    def on_click(self, box: Box, action: Callable[[], None]) -> None:
        self._zones.append((box, action))

    def click(self, x: int, y: int) -> None:
        next((action for box, action in reversed(self._zones) if box.holds(x, y)), lambda: None)()
