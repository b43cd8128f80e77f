"""End-to-end benchmarks on SmolLM2-135M. Run them on an idle machine.

See docs/internals/measurements.md. Some are apart: `./dev bench NAME --help` for `fleet`, `gate`,
`store` and `store-faults`.
"""

import argparse
import dataclasses
import os
import sys
import tempfile
from pathlib import Path

import beside_peers
import bounded
import drafts
import hybrids
import isolation
import kv_events
import kv_quality
import models
import overheads
import prefixes
import pressure
import serving
import simulation
import tiering
import tls
import traces
from setting import BUILD, MIB, MODEL, Setting, pull

NEED_TEXT = [*kv_quality.SCENARIOS, bounded.planted]
SCENARIOS = {
    scenario.__name__: scenario
    for scenario in [
        beside_peers.speed,
        beside_peers.busy,
        beside_peers.users,
        beside_peers.shared,
        beside_peers.load,
        drafts.drafts,
        hybrids.hybrids,
        serving.kv_prefill,
        serving.kv_types,
        serving.waste,
        serving.memory,
        overheads.overheads,
        kv_events.events,
        prefixes.warm,
        prefixes.prepare,
        tiering.disk,
        tiering.cliff,
        tiering.restart,
        tls.tls,
        pressure.classes,
        pressure.beams,
        pressure.streams,
        isolation.neighbours,
        isolation.scaling,
        bounded.sliding,
        simulation.simulated,
        traces.replayed,
        *NEED_TEXT,
    ]
}
# These need no download, and have flags of their own. The last mounts a disk that only it sees.
PROGRAMS = {
    "fleet": [sys.executable, "-m", "fleet"],
    "gate": [sys.executable, "-m", "gate"],
    "store": [sys.executable, "-m", "stores.speed"],
    "store-faults": [
        "unshare",
        "--map-root-user",
        "--mount",
        sys.executable,
        "-m",
        "stores.faults",
    ],
}


@dataclasses.dataclass
class Peer:
    label: str
    scenarios: list[str]  # Empty for all.
    command: str


def peer(text: str) -> Peer:
    name, command = text.split("=", 1)
    label, _, scenarios = name.partition("@")
    chosen = scenarios.split(",") if scenarios else []
    if unknown := set(chosen) - set(SCENARIOS):
        raise argparse.ArgumentTypeError(f"there is no scenario {min(unknown)}")
    return Peer(label, chosen, command)


def in_shape(setting: Setting, name: str) -> Setting:
    shape = models.SHAPES[name]
    model = setting.scratch / f"{name}.gguf"
    if isinstance(shape, models.HybridShape):
        models.generate_hybrid(shape, setting.model, model)
        setting = dataclasses.replace(setting, state_room_bytes=1024 * MIB)
    else:
        models.generate(shape, setting.model, model)
    return dataclasses.replace(setting, model=model, kv_bytes_per_token=shape.kv_bytes_per_token)


def main() -> None:
    if sys.argv[1:] and sys.argv[1] in PROGRAMS:
        command = [*PROGRAMS[sys.argv[1]], *sys.argv[2:]]
        path = os.pathsep.join(str(BUILD.parent / name) for name in ("benchmarks", "deploy"))
        os.execvpe(command[0], command, os.environ | {"PYTHONPATH": path})

    parser = argparse.ArgumentParser(
        prog="./dev bench",
        description=__doc__,
        epilog="\n".join(f"{name}: {function.__doc__}" for name, function in SCENARIOS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("scenarios", nargs="*", choices=SCENARIOS, help="default: all")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--peer",
        type=peer,
        action="append",
        default=[],
        metavar="LABEL[@SCENARIO,...]=COMMAND",
        help="a server to compare with; {model} is the GGUF, and --host and --port are added",
    )
    parser.add_argument("--shape", choices=models.SHAPES, help="of generated weights to serve")
    parser.add_argument("--instruction-set", type=str.upper, help="to hold kvkeep's servers to")
    parser.add_argument("--rounds", type=int, default=Setting.rounds, help="to take medians of")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="where load draws its SVG")
    parser.add_argument("--folder", default=BUILD, help="on the disk to measure (default: build)")
    parser.add_argument("--text", type=Path, help="planted and the quality scenarios need it")
    parser.add_argument("--trace", type=Path, help="in Mooncake's format; replayed needs it")
    parser.add_argument("--llama-perplexity", metavar="PROGRAM", help="their baseline")
    flags = parser.parse_args()
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")
    possible = [n for n, run in SCENARIOS.items() if flags.text or run not in NEED_TEXT]
    if not flags.trace:
        possible.remove("replayed")
    if not set(flags.scenarios) <= set(possible):
        parser.error("planted and the quality scenarios need --text, and replayed needs --trace")

    model = pull(MODEL)
    with tempfile.TemporaryDirectory(dir=flags.folder) as scratch:
        os.environ["KVKEEP_HOME"] = str(Path(scratch, "home"))
        os.environ.pop("XDG_STATE_HOME", None)
        setting = Setting(model, flags.threads, {}, Path(scratch))
        setting.text, setting.llama_perplexity = flags.text, flags.llama_perplexity
        setting.rounds, setting.chart = flags.rounds, flags.chart
        setting.instruction_set, setting.trace = flags.instruction_set, flags.trace
        if flags.shape:
            setting = in_shape(setting, flags.shape)
        serving.machine(setting)
        for name in flags.scenarios or possible:
            peers = [each for each in flags.peer if name in (each.scenarios or SCENARIOS)]
            setting.peers = {each.label: each.command for each in peers}
            SCENARIOS[name](setting)


if __name__ == "__main__":
    main()
