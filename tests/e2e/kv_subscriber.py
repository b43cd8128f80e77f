"""Follows a server's KV events as a router does, and is strict about their order."""

import json

import msgspec
import zmq
from harness import BLOCK, PATIENCE_S

END = (-1).to_bytes(8, "big", signed=True)


def events_flag(**config):
    config = {"enable_kv_cache_events": True, "endpoint": "tcp://*:0"} | config
    return "--kv-events-config", json.dumps({"replay_endpoint": "tcp://*:0"} | config)


class Subscriber:
    def __init__(self, server, topic=""):
        source = server.get("/kv_event_sources")[1]["0"]
        self.endpoint, self.replay_endpoint = source["endpoint"], source["replay_endpoint"]
        self.context = zmq.Context()
        self.context.setsockopt(zmq.RCVTIMEO, 1000 * PATIENCE_S)
        self.topic = topic.encode()
        self.blocks = {}  # By hash: its prefix's tokens, and its media.
        self.payloads = {}  # By number.
        self.socket = self.context.socket(zmq.SUB)
        self.socket.subscribe(topic)
        self.socket.connect(self.endpoint)
        self.wait_for_snapshot()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.context.destroy(linger=0)

    def receive(self):
        topic, number, payload = self.socket.recv_multipart()
        number = int.from_bytes(number, "big")
        assert topic == self.topic and number == max(self.payloads, default=number - 1) + 1
        self.payloads[number] = payload
        _, events, rank = msgspec.msgpack.decode(payload)
        assert rank == 0
        for event in events:
            self._apply(event)
        return events

    def _apply(self, event):
        if event["type"] == "AllBlocksCleared":
            self.blocks.clear()
        elif event["type"] == "BlockRemoved":
            for name in event["block_hashes"]:
                self.blocks[name][1].remove(event["medium"])
                if not self.blocks[name][1]:
                    del self.blocks[name]
        else:
            parent = event["parent_block_hash"]
            prefix = () if parent is None else self.blocks[parent][0]
            assert len(event["token_ids"]) == BLOCK * len(event["block_hashes"])
            for i, name in enumerate(event["block_hashes"]):
                prefix += tuple(event["token_ids"][BLOCK * i : BLOCK * (i + 1)])
                self.blocks.setdefault(name, (prefix, set()))[1].add(event["medium"])

    def wait_for_snapshot(self):
        """Of a cache that is small enough for one batch."""
        while self.receive()[0]["type"] != "AllBlocksCleared":
            pass
        assert self.receive()[0]["type"] == "AllBlocksCleared"

    def hit(self, prompt, medium=None):
        """The tokens that a router would expect to be cached."""
        held = {prefix for prefix, media in self.blocks.values() if medium in {None, *media}}
        ends = range(BLOCK, len(prompt) + 1, BLOCK)
        return max((end for end in ends if tuple(prompt[:end]) in held), default=0)

    def wait_for(self, condition):
        while not condition():
            self.receive()

    def replay(self, first):
        """Payloads by number."""
        with self.context.socket(zmq.DEALER) as dealer:
            dealer.connect(self.replay_endpoint)
            dealer.send_multipart([b"", first.to_bytes(8, "big")])
            payloads = {}
            while (frames := dealer.recv_multipart()) != [b"", b"", END, b""]:
                assert frames[:2] == [b"", self.topic]
                payloads[int.from_bytes(frames[2], "big")] = frames[3]
            return payloads
