"""The ZeroMQ sockets around the protocol cores."""
