"""A DEALER that does its own CURVE handshake (RFC 26), to send properties that libzmq never would."""

import ctypes
import os
import socket
import struct
from pathlib import Path

import zmq
from zmq.utils import z85


def find_sodium():
    """The copy that libzmq has loaded."""
    paths = [line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
    return next((ctypes.CDLL(path) for path in paths if "libsodium" in path), None)


class CurvePeer:
    def __init__(self, contact, properties):
        self._sodium = find_sodium()
        self._nonce = 0
        self._socket = socket.create_connection(("127.0.0.1", int(contact.control.rpartition(":")[2])), 60)
        self._socket.sendall(b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"CURVE".ljust(52, b"\0"))
        self._read(64)
        server, own_public, own_secret = map(
            z85.decode, (contact.server_key, contact.keys.public, contact.keys.secret)
        )
        public, self._secret = map(z85.decode, zmq.curve_keypair())
        hello = self._seal(b"CurveZMQHELLO---", bytes(64), server)
        self._send_frame(b"\x05HELLO\x01\x00" + bytes(72) + public + hello)
        welcome = self._read_frame()
        opened = self._open(welcome[24:], b"WELCOME-" + welcome[8:24], server)
        self._server, cookie = opened[:32], opened[32:]
        nonce = os.urandom(16)
        vouch = nonce + self._box(public + server, b"VOUCH---" + nonce, self._server, own_secret)
        metadata = b"".join(
            bytes([len(name)]) + name + struct.pack(">I", len(value)) + value
            for name, value in {b"Socket-Type": b"DEALER", **properties}.items()
        )
        initiate = self._seal(b"CurveZMQINITIATE", own_public + vouch + metadata, self._server)
        self._send_frame(b"\x08INITIATE" + cookie + initiate)
        assert self._read_frame().startswith(b"\x05READY")

    def close(self):
        self._socket.close()

    def ask(self, message):
        self._send_frame(b"\x07MESSAGE" + self._seal(b"CurveZMQMESSAGEC", b"\0" + message, self._server), 0)
        frame = self._read_frame()
        return self._open(frame[16:], b"CurveZMQMESSAGES" + frame[8:16], self._server)[1:]

    def _seal(self, prefix, plain, public):
        self._nonce += 1
        nonce = struct.pack(">Q", self._nonce)
        return nonce + self._box(plain, prefix + nonce, public, self._secret)

    def _box(self, plain, nonce, public, secret):
        return self._call(self._sodium.crypto_box_easy, len(plain) + 16, plain, nonce, public, secret)

    def _open(self, box, nonce, public):
        return self._call(self._sodium.crypto_box_open_easy, len(box) - 16, box, nonce, public, self._secret)

    def _call(self, function, size, data, *nonce_and_keys):
        result = ctypes.create_string_buffer(size)
        assert function(result, data, ctypes.c_ulonglong(len(data)), *nonce_and_keys) == 0
        return result.raw

    def _send_frame(self, body, flags=4):
        self._socket.sendall(struct.pack(">BQ", flags | 2, len(body)) + body)

    def _read_frame(self):
        long = self._read(1)[0] & 2
        return self._read(int.from_bytes(self._read(8 if long else 1), "big"))

    def _read(self, size):
        data = b""
        while len(data) < size:
            piece = self._socket.recv(size - len(data))
            assert piece, "the fabric hung up"
            data += piece
        return data
