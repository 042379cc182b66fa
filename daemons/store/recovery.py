"""Reading back the files that a daemon wrote before it was started again."""

from typing import TypeVar

from stepwire.daemons.host import processes
from stepwire.fabric.journal.disk import read_file, remove_file
from stepwire.schemas.errors import Malformed
from stepwire.schemas.wire import FileFormat

T = TypeVar("T")


def load_or_discard(file_format: FileFormat[T], path: str) -> T | None:
    """A damaged file is logged and removed, so that it keeps no daemon from starting."""
    try:
        return file_format.loads(read_file(path) or b"", path)
    except Malformed as error:
        processes.log(str(error))
        remove_file(path)
        return None
