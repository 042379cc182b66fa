"""The samples of all that a job's records delivers."""

from collections.abc import Callable, Iterator
from contextlib import closing

from msgspec.structs import replace

from stepwire.fabric.render.remarks import gap_text
from stepwire.fabric.subscriber import Delivery, Gap
from stepwire.schemas.frames import Output
from stepwire.srun.progress.scanning import Sample, SampleScanner
from stepwire.srun.reading.following import Following
from stepwire.srun.reading.missing import missing_notes


def samples_of(
    following: Following, on_gap: Callable[[str], None], mask: Callable[[bytes], bytes] = bytes
) -> Iterator[Sample]:
    scanner = SampleScanner(mask)
    with closing(following):
        for note in missing_notes(following.target):
            on_gap(note)
        for news in following:
            if not isinstance(news, Delivery):
                continue
            state = news.state
            for item in news.items:
                if isinstance(item, Output) and following.selection.covers(state, item.stream):
                    if state.info.key.job in following.from_files:
                        item = replace(item, time_ns=0)
                    yield from scanner.feed(state.info.key, item)
                elif isinstance(item, Gap) and following.selection.covers(state, item.stream):
                    on_gap(gap_text(state, item))
    yield from scanner.finish()
