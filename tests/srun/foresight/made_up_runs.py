"""Journals of made-up runs in the words of common programs, and what the watchdog would say of them."""

import random
import time
from types import SimpleNamespace

from stepwire.daemons.hub.outlook import Outlook
from stepwire.fabric.journal.reader import JournalReader
from stepwire.schemas.frames import Batch, Output
from stepwire.schemas.ids import StepKey
from stepwire.schemas.jobs import Job
from stepwire.srun.foresight.foresee import foresee_steps
from stepwire.srun.logfiles.memory_journal import MemoryJournal

KEY = StepKey(7, 0)
START = 1_900_000_000
EPOCHS = 20


def clock(seconds):
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes:02}:{rest:02}"


def bar(title, done, total, seconds, rest="", unit="it"):
    rate, full = done / max(seconds, 1e-3), 10 * done // total
    times = f"{clock(seconds)}<{clock((total - done) / rate) if done else '?'}"
    drawn = f"{100 * done // total:3}%|{'█' * full:10}|"
    return f"\r{title}{drawn} {done}/{total} [{times}, {rate:5.2f}{unit}/s{rest}]"


def stamp(seconds, form="%Y-%m-%d %H:%M:%S"):
    return time.strftime(form, time.gmtime(START + seconds))


def heading(at):
    return f"\nEpoch {at.epoch + 1}/{EPOCHS}\n" * (at.inner == 1)


STYLES = {
    "step i/N": lambda at: f"step {at.step}/{at.total} loss={1 / at.step:.4f}\n",
    "stamped": lambda at: f"{stamp(at.now)},120 INFO a.py:8 Step {at.step:,} of {at.total:,} val_loss=2\n",
    "tqdm": lambda at: bar("train: ", at.step, at.total, at.seconds, ", loss=0.4"),
    "Hugging Face": lambda at: (
        bar("", at.step, at.total, at.seconds)
        + f"\r  \r{{'loss': 0.5, 'epoch': {at.step / at.total * 3:.2f}}}\n" * (at.step % 50 == 0)
    ),
    "Lightning": lambda at: (
        f"\rEpoch {at.epoch}/{EPOCHS - 1} ━━╺━━━ {at.inner}/{at.size} 0:{clock(at.inner_seconds % 3600)} • "
        "0:00:07 7.50it/s v_num: 0 loss: 0.3"
    ),
    "Keras": lambda at: heading(at) + f"\r {at.inner}/{at.size} ━━━━━━ 5s 250ms/step - loss: 0.4",
    "epoch and tqdm": lambda at: bar(f"Epoch {at.epoch + 1}/{EPOCHS}: ", at.inner, at.size, at.inner_seconds),
    "heading and tqdm": lambda at: heading(at) + bar("", at.inner, at.size, at.inner_seconds),
    "epoch and step": lambda at: f"Epoch [{at.epoch + 1}/{EPOCHS}], Step [{at.inner}/{at.size}], Loss: 0.3\n",
    "epoch and global step": lambda at: f"epoch {at.epoch + 1}/{EPOCHS} step {at.step}/{at.total} loss 2\n",
    "Megatron": lambda at: (
        (
            f" [{stamp(at.now)}] iteration {at.step:8}/{at.total:8} | consumed samples: {at.step * 512} | "
            "elapsed time per iteration (ms): 913.2 | lm loss: 2.1E+00 | loss scale: 1.0 |\n"
        )
        * (at.step % 10 == 0)
    ),
    "simulation": lambda at: f" t = {at.step / at.total * 2.5:.6e} / 2.5  dt = 1.0e-04  CFL = 0.41\n",
}
UNKNOWN_TOTALS = {
    "Lightning's tqdm": lambda at: bar(f"Epoch {at.epoch}: ", at.inner, at.size, at.inner_seconds),
    "heading": lambda at: f"\nEpoch {at.epoch}\n" * (at.inner == 1) + bar("", at.inner, at.size, at.seconds),
    "torchvision": lambda at: f"Epoch: [{at.epoch}][{at.inner}/{at.size}] Time 0.3 (0.4) Loss 2.1\n",
    "batches": lambda at: f"batch {at.inner}/{at.size} loss 2\n",
    "no total": lambda at: f"step {at.step} loss 2\n",
    "loading": lambda at: bar("Loading checkpoint shards: ", at.step, at.total, at.seconds),
    "download": lambda at: bar("model.safetensors: ", at.step, at.total, at.seconds, unit="MB"),
    "tokenising": lambda at: bar("Running tokenizer on dataset: ", at.step, at.total, at.seconds),
    "map": lambda at: bar("Map (num_proc=8): ", at.step, at.total, at.seconds, unit=" examples"),
    "evaluation": lambda at: bar("Validation DataLoader 0: ", at.step, at.total, at.seconds),
    "evaluation steps": lambda at: f"[eval] step {at.step}/{at.total} loss 2\n",
}


def run(style, seconds, *, total=4000, first=0, start_up=0, warm_up=(0, 1), pause=0, seed=0):
    """Pieces of output with their times. The steps take about `seconds`, and `pause` of that again."""
    chance, size, now = random.Random(seed), total // EPOCHS, start_up
    each, inner_start = seconds / (total - first), start_up
    yield 0, f"{stamp(0, '%a %b %d %H:%M:%S UTC %Y')}\n"
    for shard in range(1, 21):
        yield start_up * shard / 20, bar("Loading checkpoint shards: ", shard, 20, start_up * shard / 20)
    yield start_up, "\n"
    for step in range(first + 1, total + 1):
        now += each * chance.uniform(0.8, 1.2) * (warm_up[1] if step - first <= warm_up[0] else 1)
        epoch, inner = divmod(step - 1, size)
        places = dict(step=step, total=total, epoch=epoch, inner=inner + 1, size=size)
        times = dict(now=now, seconds=now - start_up, inner_seconds=now - inner_start)
        yield now, style(SimpleNamespace(**places, **times))
        if pause and step % (size // 4) == 0:
            now += pause * each * (size // 4)
        if inner + 1 == size:
            inner_start = now


class MadeUpJob:
    """It is its own catalog."""

    def __init__(self, limit, **details):
        record = dict(kind="sbatch", state="RUNNING", started_ns=START * 10**9, time_limit_seconds=limit)
        self.job = Job(id=KEY.job, name="fit", user="me", **record | details)
        self.journal = MemoryJournal(KEY, "fit", START * 10**9, 2**30)
        self.journal.place(0, "n0")
        self.now = self._size = 0

    def write(self, seconds, text):
        self.now, data = seconds, text.encode()
        if data:
            self.journal.append([Output(0, self._size, self.now_ns(KEY), memoryview(data))], self.now_ns(KEY))
            self._size += len(data)

    def report(self, usage):
        self.journal.state.sources[0].usage_at = self.journal.end
        self.journal._write([], Batch(KEY, 0, 0, [usage]), usage.time_ns)

    def reader(self, key):
        return JournalReader(self.journal, key)

    def now_ns(self, key):
        return int((START + self.now) * 1e9)

    def forecasts(self):
        return foresee_steps(self, self.job, [self.journal.state])

    def after(self, pieces, seconds):
        for at, text in pieces:
            if at > seconds:
                break
            self.write(at, text)
        self.now = seconds
        return self.forecasts()


def watched(pieces, limit):
    """The watchdog's first forecast or None, when it came, and how many errands that took."""
    made, outlook, errands = MadeUpJob(limit), Outlook(limit), 0
    for at, text in pieces:
        if at > limit:
            break
        before = made.now
        made.write(at, text)
        if outlook.advance(at - before, {}, wrote=bool(text)):
            outlook.begin_look()
            errands += 1
            if found := made.forecasts():
                return found[0], at, errands
    return None, limit, errands
