"""A bounded search for the files that trainers write. It only lists folders."""

import heapq
import os
import re
from collections.abc import Iterable
from contextlib import suppress

from msgspec import Struct

_CALLS = 1000
_ENTRIES = 2000
"""Of one folder."""
_SUBFOLDERS = 200
_DEPTH = 5
_SAVING_SECONDS = 60
_FILE = re.compile(r"metrics\.csv|trainer_state\.json|events\.out\.tfevents\..*")
_LIKELY = re.compile(r"log|runs?$|out|result|version_|checkpoint|tb|tensorboard|exp|train", re.IGNORECASE)
_NEVER = re.compile(
    r"\..*|__pycache__|node_modules|site-packages|wandb|v?envs?|(?:mini|ana)(?:conda|forge)\d?"
)


class Candidate(Struct, frozen=True):
    path: str
    changed_seconds: float


class Search:
    def __init__(self) -> None:
        self.found: dict[str, Candidate] = {}
        self._seen: set[str] = set()

    def look(self, roots: Iterable[str], since_seconds: float) -> None:
        """Likely names and folders that have changed come first. Links are not followed."""
        calls = _CALLS
        queue = [(0, float(order), root, 0) for order, root in enumerate(roots)]
        while queue and calls > 0:
            _, _, folder, depth = heapq.heappop(queue)
            if folder in self._seen:
                continue
            self._seen.add(folder)
            calls -= 1
            with suppress(OSError), os.scandir(folder) as listing:
                entries = [entry for entry, _ in zip(listing, range(_ENTRIES), strict=False)]
                calls -= len(entries) // 100
                for entry in entries:
                    if _FILE.fullmatch(entry.name) and entry.is_file() and (calls := calls - 1) > 0:
                        self.found[entry.path] = Candidate(entry.path, entry.stat().st_mtime)
                below = [
                    e for e in entries if e.is_dir(follow_symlinks=False) and not _NEVER.fullmatch(e.name)
                ]
                below.sort(key=lambda each: (bool(_LIKELY.search(each.name)), len(each.name), each.name))
                for entry in below[-max(1, min(_SUBFOLDERS, calls // 2)) :] if depth < _DEPTH else ():
                    calls -= 1
                    changed = entry.stat(follow_symlinks=False).st_mtime
                    rank = 1 + 2 * (changed < since_seconds) + (not _LIKELY.search(entry.name))
                    heapq.heappush(queue, (rank, -changed, entry.path, depth + 1))


def trainers_files_in(folder: str) -> list[str]:
    """Of a Trainer's checkpoints only the last, and its events only if they have gone on since."""
    search = Search()
    search.look([folder.rstrip("/") or "/"], 0)
    files = newest_states(search.found.values())
    for state in [each for each in files if each.path.endswith("/trainer_state.json")]:
        runs = re.sub(r"(/checkpoint-\d+)?/trainer_state.json$", "/runs/", state.path)
        events = [each for each in files if each.path.startswith(runs)]
        if all(each.changed_seconds < state.changed_seconds + _SAVING_SECONDS for each in events):
            files = [each for each in files if each not in events]
    return sorted(each.path for each in files)


def newest_states(files: Iterable[Candidate]) -> list[Candidate]:
    """The newest first. Each checkpoint's state has all history before it."""
    newest: dict[str, Candidate] = {}
    for each in sorted(
        files, key=lambda file: (file.changed_seconds, len(file.path), file.path), reverse=True
    ):
        newest.setdefault(re.sub(r"/checkpoint-\d+(?=/trainer_state)", "", each.path), each)
    return [*newest.values()]
