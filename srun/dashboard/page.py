"""What the application and its pages need of each other."""

from typing import Protocol

from stepwire.srun.dashboard.drawing import Sheet


class Page(Protocol):
    def start(self) -> None: ...

    def stop(self) -> None: ...

    def draw(self, sheet: Sheet) -> None: ...

    def press(self, key: str) -> None:
        """A printable character, or Textual's name of another key."""

    def paste(self, text: str) -> None: ...

    def wheel(self, x: int, y: int, rows: int) -> None: ...


class Host(Protocol):
    def news(self) -> None:
        """Has the page drawn again. Any thread may call this."""

    def open_job(self, job: int, step: int | None, attempt: int | None) -> None: ...

    def open_list(self, job: int | None) -> None: ...

    def leave(self) -> None: ...
