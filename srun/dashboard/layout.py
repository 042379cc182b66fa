"""Where panes and cells go on a screen of a given size."""

from msgspec import Struct

_LEAST_WIDTH = 38
_LEAST_HEIGHT = 6
_GOOD_WIDTH = 90
_GOOD_HEIGHT = 14
_MOST_PANES = 36
NAME_WIDTH = 24
STATUS_WIDTH = 10
FIGURES_WIDTH = 26


def name_width(names: list[str]) -> int:
    """Of the part of a cell that holds the mark and the name."""
    return min(NAME_WIDTH, max(map(len, names), default=0)) + 4


class Box(Struct, frozen=True):
    x: int
    y: int
    width: int
    height: int

    def holds(self, x: int, y: int) -> bool:
        return 0 <= x - self.x < self.width and 0 <= y - self.y < self.height


class Grid(Struct, frozen=True):
    columns: int
    rows: int
    width: int
    height: int

    @classmethod
    def of_panes(cls, count: int, width: int, height: int) -> "Grid":
        """As many on a page as stay readable, in the shape that suits lines of text best."""
        most_columns, most_rows = max(1, width // _LEAST_WIDTH), max(1, height // _LEAST_HEIGHT)
        count = max(1, min(count, most_columns * most_rows, _MOST_PANES))

        def merit(grid: Grid) -> tuple[float, int]:
            room = min(width / grid.columns / _GOOD_WIDTH, height / grid.rows / _GOOD_HEIGHT)
            return room * (count / grid.size) ** 2, -grid.columns

        grids = (cls(columns, -(-count // columns), width, height) for columns in range(1, most_columns + 1))
        return max((grid for grid in grids if grid.rows <= most_rows), key=merit)

    @classmethod
    def of_cells(cls, names: list[str], width: int, height: int) -> "Grid":
        """Cells tell as much as still lets all nodes fit, down to a bare mark. It leaves room for a pane."""
        named, room = name_width(names), height - min(_LEAST_HEIGHT + 1, height // 2)
        for cell in (named + STATUS_WIDTH + FIGURES_WIDTH, named + STATUS_WIDTH, named, 2):
            columns = max(1, (width - 1) // cell)
            if columns * room >= len(names):
                break
        rows = max(1, min(room, -(-len(names) // columns)))
        return cls(columns, rows, columns * cell, rows)

    @property
    def size(self) -> int:
        return self.columns * self.rows

    def page(self, index: int, count: int) -> range:
        """The items that share a page with this one."""
        first = index - index % self.size
        return range(first, min(count, first + self.size))

    def box(self, index: int) -> Box:
        row, column = divmod(index % self.size, self.columns)
        x, y = self.width * column // self.columns, self.height * row // self.rows
        return Box(
            x, y, self.width * (column + 1) // self.columns - x, self.height * (row + 1) // self.rows - y
        )
