#!/usr/bin/env python3
"""Times allhands beside Open MPI 5, MPICH 5 and Intel MPI in interleaved runs, and prints the speed-ups.

It installs the three MPIs under --peers (with micromamba and pip) unless they are there.
Build first: cargo build --release -p allhands
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median

ROOT = Path(__file__).resolve().parent.parent
OPERATIONS = "all_reduce,all_gather,all_gather_v,all_to_all,reduce_scatter,broadcast,send_recv"
SIZES = ",".join(str(64 << shift) for shift in range(0, 21, 4))
OURS = {"private": [], "shared": ["--shared"], "threads": ["--threads"]}
# How each MPI is installed and launched, given its prefix.
PEERS = {
    "ompi5": (
        "micromamba create -q -y -p {0} -c conda-forge openmpi=5",
        "{0}/bin/mpirun --allow-run-as-root --oversubscribe --mca pml ob1 --mca btl self,sm",
    ),
    "mpich5": ("micromamba create -q -y -p {0} -c conda-forge mpich=5", "{0}/bin/mpiexec -bind-to core"),
    "impi": (
        "python3 -m venv {0} && {0}/bin/pip install -q impi-rt impi-devel",
        "env I_MPI_ROOT={0} I_MPI_FABRICS=shm PATH={0}/bin:/usr/bin:/bin {0}/bin/mpiexec",
    ),
}

Cell = tuple[str, int]
Times = dict[str, dict[Cell, float]]


def peer_command(name: str, peers: Path, ranks: int) -> list[str]:
    """Installs and builds what is missing, and gives the command that runs mpi_bench on that MPI."""
    prefix = peers.resolve() / name
    install, launch = (template.format(shlex.quote(str(prefix))) for template in PEERS[name])
    if not prefix.exists():
        subprocess.run(install, shell=True, check=True, stdout=sys.stderr)
    source, program = ROOT / "benches/peers/mpi_bench.c", prefix / "mpi_bench"
    if not program.exists() or program.stat().st_mtime < source.stat().st_mtime:
        flags = ["-O3", "-march=native", f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"]
        subprocess.run(["gcc", str(source), "-o", str(program), *flags], check=True)
    return [*shlex.split(launch), "-n", str(ranks), str(program)]


def measure(args: argparse.Namespace) -> None:
    """Appends to the results. All contenders time one operation before any times the next."""
    allhands = [str(Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release/allhands"), "bench", "--json"]
    for operation in args.operations.split(",") * args.passes:
        for name in args.contenders.split(","):
            if name in OURS:
                command = [*allhands, *OURS[name], f"-n{args.ranks}", "--operations", operation, "--sizes", args.sizes]
            else:
                command = [*peer_command(name, args.peers, args.ranks), operation, args.sizes]
            output = subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, timeout=1800).stdout
            with args.results.open("a") as results:
                results.writelines(json.dumps({**json.loads(row), "by": name}) + "\n" for row in output.splitlines())


def load(results: Path) -> Times:
    """The median over the passes, in microseconds."""
    samples: dict[str, dict[Cell, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in map(json.loads, results.read_text().splitlines()):
        samples[row["by"]][row["operation"], row["bytes"]].append(row["microseconds"])
    return {name: {cell: median(times) for cell, times in cells.items()} for name, cells in samples.items()}


def size_name(size: int) -> str:
    for shift, unit in ((20, "MiB"), (10, "KiB")):
        if size > 0 and size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def speed_ups(times: Times, name: str) -> dict[Cell, float]:
    """The time of the fastest MPI in each cell, divided by ours."""
    peers = [times[peer] for peer in PEERS if peer in times]
    return {cell: min(peer[cell] for peer in peers) / time for cell, time in times[name].items()}


def report(times: Times, name: str) -> None:
    ratios = speed_ups(times, name)
    sizes = sorted({size for _, size in ratios})
    print(f"\n| {name} | " + " | ".join(map(size_name, sizes)) + " |\n|---" + "|--:" * len(sizes) + "|")
    for operation in dict.fromkeys(operation for operation, _ in ratios):
        row = [(operation, size) for size in sizes]
        cells = [
            f"{float(f'{times[name][cell]:.3g}'):g} ({ratios[cell]:.2f}×)" if cell in ratios else "" for cell in row
        ]
        print(f"| {operation} | " + " | ".join(cells) + " |")
    large = [ratio for (_, size), ratio in ratios.items() if size >= 256 << 10]
    print(f"\nGeometric mean {geometric_mean(ratios.values()):.2f}×, lowest {min(ratios.values()):.2f}×", end="")
    print(f"; from 256 KiB up {geometric_mean(large):.2f}×." if large else ".")


def plot(times: Times, file: Path) -> None:
    from matplotlib import pyplot  # type: ignore[import-not-found, unused-ignore]

    names = [name for name in OURS if name in times]
    figure, panels = pyplot.subplots(1, len(names), figsize=(5 * len(names), 3.6), sharey=True, squeeze=False)
    for name, panel in zip(names, panels[0]):
        ratios = speed_ups(times, name)
        for operation in dict.fromkeys(operation for operation, _ in ratios):
            points = [(size_name(size), ratio) for (other, size), ratio in ratios.items() if other == operation]
            panel.plot(*zip(*points), marker="o", markersize=3, label=operation)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set(title=f"{name} buffers", xlabel="buffer size")
    panels[0][0].set(ylabel="speed-up over the fastest MPI", ylim=(0, None))
    panels[0][0].legend(fontsize="x-small", ncols=2)
    figure.savefig(file, bbox_inches="tight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a file of JSON lines; new passes are added to those in it")
    parser.add_argument("--peers", type=Path, default=ROOT / "target/peers")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--operations", default=OPERATIONS)
    parser.add_argument("--sizes", default=SIZES, help="in bytes")
    parser.add_argument("--contenders", default="private,ompi5,shared,mpich5,impi", help=", ".join([*OURS, *PEERS]))
    parser.add_argument("--plot", type=Path, help="also draw the speed-ups into this file; it needs matplotlib")
    args = parser.parse_args()
    measure(args)
    times = load(args.results)
    for name in OURS:
        if name in times:
            report(times, name)
    if args.plot:
        plot(times, args.plot)


if __name__ == "__main__":
    main()
