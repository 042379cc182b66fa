"""Colours and marks. Each state has a mark of its own, so none depends on colour alone."""

from zlib import crc32

from rich.style import Style

BACKGROUND = "#14171f"
BASE = Style(color="#d5d9e2", bgcolor=BACKGROUND)
BAR = Style(bgcolor="#232837")
FAINT = Style(color="#8790a5")
FRAME = Style(color="#414860")
STRONG = Style(color="#ffffff", bold=True)
ACCENT = Style(color="#7aa2f7", bold=True)
BRAND = Style(color=BACKGROUND, bgcolor="#7aa2f7", bold=True)
CHOSEN = Style(bgcolor="#2f3a5c")
SELECTED_CELL = Style(bgcolor="#414860", bold=True, underline=True)
MATCH = Style(color=BACKGROUND, bgcolor="#e9c46a")
STDERR = Style(color="#f2b8a2")
GOOD = Style(color="#7fce8c")
WARNING = Style(color="#e9c46a")
BAD = Style(color="#ff6b7a")

# Most urgent first.
HEALTH = {
    "lost": ("!", Style(color="#d896ff")),
    "failed": ("✗", BAD),
    "silent": ("◆", WARNING),
    "starting": ("○", FAINT),
    "running": ("●", GOOD),
    "unknown": ("?", FAINT),
    "done": ("✓", Style(color="#6fb7d6")),
}
TROUBLE = ("lost", "failed", "silent")
REMARKS = {"gap": WARNING + Style(reverse=True), "failure": BAD + Style(bold=True), "notice": WARNING}
_STATES = {"PENDING": "starting", "RUNNING": "running", "COMPLETING": "running", "COMPLETED": "done"}
_CURVES = [Style(color=each) for each in ("#7aa2f7", "#ff9e64", "#73daca", "#bb9af7", "#f78fb3", "#b5ce6a")]
_LABELS = [Style(color=each) for each in ("#7aa2f7", "#73daca", "#bb9af7", "#9ece6a", "#7dcfff", "#d7a6c8")]


def state_style(state: str) -> Style:
    """For the state of a job or step."""
    return HEALTH[_STATES.get(state, "failed")][1]


def curve_style(number: int) -> Style:
    return _CURVES[number % len(_CURVES)]


def label_style(label: str) -> Style:
    return _LABELS[crc32(label.encode()) % len(_LABELS)]
