import contextlib
import os
import random

import pytest
from msgspec.structs import replace

from stepwire.fabric.net import shared_memory
from stepwire.fabric.net.lane import TICKET_BYTES, TICKET_PREFIX, Lane, Lanes
from stepwire.fabric.net.parcels import Parcel, Parcels
from stepwire.schemas import limits, wire
from stepwire.schemas.errors import Malformed
from stepwire.schemas.frames import Ticket
from stepwire.schemas.ids import StepKey
from stepwire.schemas.messages import Following

MESSAGES = [random.Random(seed).randbytes(limits.FRAME_BYTES - seed) for seed in range(12)]


@pytest.fixture
def lane():
    with contextlib.closing(Lane()) as lane:
        yield lane


def is_ticket(message):
    return len(message) <= TICKET_BYTES and message.startswith(TICKET_PREFIX)


def test_a_lane_carries_nothing_until_it_is_accepted(lane):
    assert lane.carry(MESSAGES[0]) is MESSAGES[0]
    assert is_ticket(lane.offer) and Lanes().redeem(lane.offer) is None
    assert is_ticket(lane.carry(MESSAGES[0]))


def test_a_full_lane_overwrites_nothing_and_frees_up_as_it_is_read(lane):
    lanes = Lanes()
    lanes.redeem(lane.offer)
    for _ in range(2):
        sent = [lane.carry(message) for message in MESSAGES]
        assert 0 < sum(map(is_ticket, sent)) < len(sent)
        lanes.drop_idle()
        lanes.drop_idle()
        for message, each in zip(MESSAGES, sent, strict=True):
            assert (lanes.redeem(each) if is_ticket(each) else each) == message
            lanes.release()


def test_a_hub_accepts_only_so_many_lanes():
    lanes = Lanes()
    with contextlib.ExitStack() as stack:
        offered = [stack.enter_context(contextlib.closing(Lane())) for _ in range(limits.LANES + 3)]
        for lane in offered:
            lanes.redeem(lane.offer)
        assert sum(is_ticket(lane.carry(MESSAGES[0])) for lane in offered) == limits.LANES


def test_a_ticket_of_a_closed_lane_is_only_a_lost_message():
    with contextlib.closing(Lane()) as lane:
        Lanes().redeem(lane.offer)
        ticket = lane.carry(MESSAGES[0])
    with contextlib.closing(Lane()):  # it takes the same descriptor
        assert Lanes().redeem(ticket) is None


@pytest.mark.parametrize("fields", [{"slot": 99}, {"slot": -1}, {"size": 2**30}, {"size": -1}])
def test_a_ticket_cannot_point_outside_its_lane(lane, fields):
    ticket = replace(wire.Codec(Ticket).decode(lane.offer), **fields)
    with pytest.raises(Malformed):
        Lanes().redeem(wire.encode(ticket))


def test_only_the_named_memory_can_be_borrowed(tmp_path):
    memory = shared_memory.create(10)
    with open(tmp_path / "secret", "wb") as file, open(memory.fd, "rb"):
        os.close(shared_memory.borrow(memory))
        for wrong in ({"token": memory.token + 1}, {"size": 11}, {"fd": file.fileno()}, {"pid": 0}):
            assert shared_memory.borrow(replace(memory, **wrong)) is None


def test_a_sender_holds_only_so_many_parcels():
    with contextlib.closing(Parcels()) as parcels:
        feeds = [Following(StepKey(1, 0), 1, number << 20, memoryview(MESSAGES[0])) for number in range(40)]
        wrapped = [parcels.wrap(feed) for feed in feeds]
        assert [feed.size for feed in wrapped] == [len(MESSAGES[0])] * 40
        assert sum(feed.parcel is not None for feed in wrapped) == 16


@pytest.mark.parametrize(
    "missing", [[], ["memfd_create", "MFD_CLOEXEC", "splice"]], ids=["full", "as conda's"]
)
def test_input_in_a_pipe_outlives_its_parcel(monkeypatch, missing):
    for name in missing:
        monkeypatch.delattr(os, name, raising=False)
    with contextlib.closing(Parcels()) as parcels:
        data = MESSAGES[0][:60_000]
        feed = parcels.wrap(Following(StepKey(1, 0), 1, 0, memoryview(data)))
        assert not feed.data and feed.size == len(data)
        readable, writable = os.pipe()
        with open(readable, "rb") as pipe:
            assert Parcel.open(feed.parcel).write_to(writable, 5) == len(data) - 5
            os.close(writable)
            parcels.release(len(data))
            assert Parcel.open(feed.parcel) is None
            parcels.wrap(Following(StepKey(1, 0), 1, len(data), memoryview(MESSAGES[1])))
            assert pipe.read() == data[5:]
