"""Runs a small training job on a fabric of its own, and saves what the dashboard shows of it.

python examples/dashboard_screenshot.py docs/dashboard.svg
"""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile
import time
from html import escape
from pathlib import Path

from rich.terminal_theme import MONOKAI
from textual.strip import Strip

from stepwire.srun.dashboard import theme
from stepwire.srun.dashboard.app import Dashboard
from stepwire.srun.reading.targets import resolve

# Rank 2 hangs and rank 4 fails, while the others go on.
TRAINING = r"""
rank=$SLURM_PROCID
for step in $(seq 1 600); do
    printf '\r\033[K'
    if [ $rank = 2 ] && [ $step = 6 ]; then echo "loading shard 0412 from the object store"; sleep 600; fi
    if [ $rank = 4 ] && [ $step = 9 ]; then
        echo 'batch 90: 4096 sequences'
        printf 'Traceback (most recent call last):\n  File "train.py", line 88, in step\n' >&2
        printf '    loss.backward()\nRuntimeError: CUDA out of memory\n' >&2
        exit 1
    fi
    printf 'step %3d  loss \033[36m1.%03d\033[0m  %d tok/s\n' \
        $((step * 10)) $((9000 / (step + 9) + RANDOM % 20)) $((41000 + RANDOM % 900))
    [ $((step % 6)) = 0 ] && printf '\033[32mcheckpoint saved\033[0m\n'
    bar=$(printf '%*s' $((step % 20 + 1)) '')
    printf 'epoch %d %3d%% \033[38;5;111m%s\033[0m' $((step / 20 + 1)) $((step % 20 * 5 + 5)) "${bar// /━}"
    sleep 0.5
done
"""
CELL_WIDTH, CELL_HEIGHT, MARGIN = 8.43, 17, 10


def svg(rows: list[Strip]) -> str:
    """Each run of text is placed by its column, so that the reader's own monospace font will do."""
    width, height = rows[0].cell_length * CELL_WIDTH + 2 * MARGIN, len(rows) * CELL_HEIGHT + 2 * MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:.0f} {height}" font-size="14" '
        'font-family="DejaVu Sans Mono,Menlo,Consolas,monospace">',
        f'<rect width="100%" height="100%" rx="8" fill="{theme.BACKGROUND}"/>',
    ]
    for number, row in enumerate(rows):
        x, y = float(MARGIN), MARGIN + number * CELL_HEIGHT
        for segment in row.simplify():
            style, length = theme.BASE + segment.style, segment.cell_length * CELL_WIDTH
            ink, paper = (each.get_truecolor(MONOKAI).hex for each in (style.color, style.bgcolor) if each)
            if style.reverse:
                ink, paper = paper, ink
            if paper != theme.BACKGROUND:
                parts.append(f'<rect x="{x:.1f}" y="{y}" width="{length:.1f}" height="17" fill="{paper}"/>')
            if text := segment.text.strip():
                indent = segment.text.index(text) * CELL_WIDTH
                bold = ' font-weight="bold"' if style.bold else ""
                place = f'x="{x + indent:.1f}" y="{y + 13}" textLength="{len(text) * CELL_WIDTH:.1f}"'
                words = escape(text).replace(" ", "&#160;")
                parts.append(f'<text {place} fill="{ink}"{bold}>{words}</text>')
            x += length
    return "\n".join([*parts, "</svg>\n"])


async def photograph(size: tuple[int, int]) -> list[Strip]:
    target = resolve("train", "local")
    app = Dashboard(target.backend, target.job.id)
    deadline = time.monotonic() + 60
    async with app.run_test(size=size):
        while not any("silent for 1" in row.text for row in app.canvas.sheet.rows):
            if time.monotonic() > deadline:
                sys.exit("the dashboard did not report the hanging task")
            await asyncio.sleep(0.1)
        return app.canvas.sheet.rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--nodes", default="6", help="at least 5")
    parser.add_argument("--size", type=int, nargs=2, default=(120, 32), metavar=("COLUMNS", "ROWS"))
    options = parser.parse_args()

    def stepwire(*words: str) -> None:
        command = [sys.executable, "-m", "stepwire", *words]
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)

    with tempfile.TemporaryDirectory() as home:
        os.environ.pop("STEPWIRE_KEY", None)
        os.environ.update(STEPWIRE_HOME=home, STEPWIRE_BACKEND="local")
        try:
            stepwire("up", "--nodes", options.nodes)
            stepwire("srun", "--detach", "-J", "train", "-N", options.nodes, "bash", "-c", TRAINING)
            options.output.write_text(svg(asyncio.run(photograph(tuple(options.size)))), encoding="utf-8")
        finally:
            stepwire("down")


if __name__ == "__main__":
    main()
