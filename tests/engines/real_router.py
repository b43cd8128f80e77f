"""What the tests need to know of a running vllm-router."""

import itertools
import re
import time

from harness import BLOCK, COMPLETIONS, Call, tokens, wait_for
from valkey import HOST

SEEDS = itertools.count(1000)


def post(port, key, path, body):
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    return Call((HOST, port), "POST", path, body, headers).result()


def wait_until_heard(send_to_replica, port, key, metrics_port):
    """Until the router finds a new prompt of that replica's, and so all before it, in its index."""

    def hits():
        _, text = Call((HOST, metrics_port), "GET", "/metrics", None).result()
        return re.findall(r'^vllm_router_kv_placement_lookups_total\{\w+="hit"} .*', text, re.M)

    def is_found():
        body = {"prompt": tokens(next(SEEDS), BLOCK + 1), "max_tokens": 1}
        send_to_replica(body)
        time.sleep(0.03)  # It looks for events every 10 ms.
        before = hits()
        assert post(port, key, COMPLETIONS, body)[0] == 200
        return hits() != before

    wait_for(is_found)
