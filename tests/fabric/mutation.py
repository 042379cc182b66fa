"""Ways to spoil a valid message."""

import msgspec

_ODD = (-1, -2, 0, 1, 2, 7, 2**31, 2**32, 2**62, 2**64 - 1, -(2**63), 1e308, float("nan"), True, None)
_ODD += ("", "n2", "../..", "\x1b[2J\0", "x" * 5000, b"", b"\xff\0", [], [[]], {})


def spoil_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice((0, 1, 1, 1, 8, len(data)))] = rng.randbytes(rng.choice((0, 1, 1, 1, 8)))
    return bytes(data)


def spoil_value(rng, packed):
    """Keeps the encoding sound and swaps one value, mostly for one of its type, to get past the decoder."""
    root = [msgspec.msgpack.decode(packed)]
    places, queue = [], [root]
    for holder in queue:
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            if isinstance(holder[key], list | dict):
                queue.append(holder[key])
    holder, key = rng.choice(places)
    alike = [each for each in _ODD if type(each) is type(holder[key])]
    holder[key] = rng.choice(alike if alike and rng.random() < 0.8 else _ODD)
    return msgspec.msgpack.encode(root[0])
