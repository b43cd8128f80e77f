"""What TLS costs, on the server's port and on its link to Valkey."""

import secrets
import ssl
import subprocess
from pathlib import Path
from urllib.parse import urlencode

from pairs import COLUMNS, compare, take_turns
from servers import HOST, free_port, prompt
from setting import Rows, Setting, print_table
from tiering import valkey

CLIENTS = 8
PAIRS_A_ROUND = 3
HISTORY_TOKENS = 512
POOL_TOKENS = 1280  # Two chats, so each turn evicts those of the turn before.


def _self_signed(setting: Setting) -> Path:
    """With its key, which is of the usual kind that has the slowest handshake."""
    pem = setting.scratch / "tls.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=kvkeep -addext"
    words = [*command.split(), f"subjectAltName=IP:{HOST}", "-out", str(pem), "-keyout", str(pem)]
    subprocess.run(words, check=True, capture_output=True)
    return pem


def _https(setting: Setting, pem: Path) -> Rows:
    def prompts_of(turn: int) -> list[list[int]]:
        return [prompt(f"{turn} {client}", 16) for client in range(CLIENTS)]

    client = ssl.create_default_context(cafile=pem)
    with (
        setting.kvkeep(4096) as plain,
        setting.kvkeep(4096, "--ssl-certfile", pem, tls=client) as secure,
    ):
        turns = take_turns([plain, secure], prompts_of, 64, PAIRS_A_ROUND * setting.rounds)
    return [[f"HTTPS: {CLIENTS} streams, each on a new connection", *compare(turns)]]


def _rediss(setting: Setting, pem: Path) -> Rows:
    def remote(url: str) -> list[object]:
        key_file = setting.scratch / f"{url.partition(':')[0]}.key"  # So that they share no block.
        key_file.write_text(secrets.token_hex(32))
        return ["--remote-cache", url, "--cache-key-file", key_file]

    def chats_of(turn: int) -> list[list[int]]:
        histories = (prompt(f"chat {turn % 3} {each}", HISTORY_TOKENS) for each in range(2))
        return [history + prompt(f"turn {turn}", 32) for history in histories]

    def new_prompts_of(turn: int) -> list[list[int]]:
        return [prompt(f"new {turn} {each}", 256) for each in range(2)]

    port, pairs = free_port(), PAIRS_A_ROUND * setting.rounds
    files = ["--tls-cert-file", pem, "--tls-key-file", pem, "--tls-ca-cert-file", pem]
    secure_url = f"rediss://{HOST}:{port}?{urlencode({'ssl_ca_certs': pem, 'ssl_certfile': pem})}"
    with (
        valkey("--tls-port", port, *files) as url,
        setting.kvkeep(POOL_TOKENS, *remote(url)) as plain,
        setting.kvkeep(POOL_TOKENS, *remote(secure_url)) as secure,
    ):
        servers = [plain, secure]
        written = take_turns(servers, new_prompts_of, 32, pairs)
        take_turns(servers, chats_of, 1, 3)
        restored = take_turns(servers, chats_of, 64, pairs)
        for server in servers:
            blocks = server.metrics()("kvkeep_tier_hits_total", "remote")
            if 16 * blocks < 0.75 * pairs * 2 * HISTORY_TOKENS:
                raise RuntimeError("too few blocks came from Valkey for this to measure them")
    return [
        ["rediss: new prompts, all written", *compare(written)],
        [f"rediss: every chat's {HISTORY_TOKENS} tokens restored", *compare(restored)],
    ]


def tls(setting: Setting) -> None:
    """Throughput over HTTPS, and with Valkey behind rediss://, beside plain servers, in turns."""
    pem = _self_signed(setting)
    rows = [*_https(setting, pem), *_rediss(setting, pem)]
    print_table("Tokens a second", ["Plain", "TLS", *COLUMNS], rows)
