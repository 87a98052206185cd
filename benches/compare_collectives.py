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
# A cache line that takes longer than this between the cores of two ranks has left a shared cache.
NEAR_NANOSECONDS = 115
# How each MPI is installed and launched, given its prefix.
PEERS = {
    "ompi5": (
        "micromamba create -q -y -p {0} -c conda-forge openmpi=5",
        "{0}/bin/mpirun --allow-run-as-root --oversubscribe --mca pml ob1 --mca btl self,sm --mca osc sm",
    ),
    "mpich5": ("micromamba create -q -y -p {0} -c conda-forge mpich=5", "{0}/bin/mpiexec -bind-to core"),
    "impi": (
        "python3 -m venv {0} && {0}/bin/pip install -q impi-rt impi-devel",
        "env I_MPI_ROOT={0} I_MPI_FABRICS=shm PATH={0}/bin:/usr/bin:/bin {0}/bin/mpiexec",
    ),
}

# An operation, its bytes, and where the cores were: "near", "far", or "" if that was not measured.
Cell = tuple[str, int, str]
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
    """Appends to the results. In each pass the contenders take turns."""
    allhands = [str(Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release/allhands"), "bench", "--json"]
    allhands += [f"-n{args.ranks}", "--operations", args.operations, "--sizes", args.sizes]
    flags = ["--trips"] * (args.ranks == 2) + ["--non-blocking"] * args.non_blocking
    for name in args.contenders.split(",") * args.passes:
        if name in OURS:
            command = allhands + OURS[name]
        else:
            command = [*peer_command(name, args.peers, args.ranks), args.operations, args.sizes]
        output = subprocess.run(command + flags, check=True, text=True, stdout=subprocess.PIPE, timeout=1800).stdout
        with args.results.open("a") as results:
            results.writelines(json.dumps({**json.loads(row), "by": name}) + "\n" for row in output.splitlines())


def load(results: Path) -> Times:
    """The median over the passes, in microseconds. A row during which the cores moved is left out."""
    samples: dict[str, dict[Cell, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in map(json.loads, results.read_text().splitlines()):
        places = {"far" if trip > NEAR_NANOSECONDS else "near" for trip in row.get("trip_nanoseconds", []) if trip}
        if len(places) < 2:
            samples[row["by"]][row["operation"], row["bytes"], "".join(places)].append(row["microseconds"])
    return {name: {cell: median(times) for cell, times in cells.items()} for name, cells in samples.items()}


def size_name(size: int) -> str:
    for shift, unit in ((20, "MiB"), (10, "KiB")):
        if size > 0 and size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def speed_ups(times: Times, name: str) -> dict[Cell, float]:
    """The time of the fastest MPI divided by ours, in each cell that all have been timed in."""
    peers = [times[peer] for peer in PEERS if peer in times]
    cells = [cell for cell in times[name] if all(cell in peer for peer in peers)]
    return {cell: min(peer[cell] for peer in peers) / times[name][cell] for cell in cells}


def report(times: Times, name: str, place: str) -> None:
    ratios = {cell: ratio for cell, ratio in speed_ups(times, name).items() if cell[2] == place}
    if not ratios:
        return
    sizes = sorted({cell[1] for cell in times[name]})
    title = f"{name}, {place}" if place else name
    print(f"\n| {title} | " + " | ".join(map(size_name, sizes)) + " |\n|---" + "|--:" * len(sizes) + "|")
    for operation in dict.fromkeys(cell[0] for cell in times[name]):
        row = [(operation, size, place) for size in sizes]
        cells = [
            f"{float(f'{times[name][cell]:.3g}'):g} ({ratios[cell]:.2f}×)" if cell in ratios else "" for cell in row
        ]
        print(f"| {operation} | " + " | ".join(cells) + " |")
    large = [ratio for cell, ratio in ratios.items() if cell[1] >= 256 << 10]
    print(f"\nGeometric mean {geometric_mean(ratios.values()):.2f}×, lowest {min(ratios.values()):.2f}×", end="")
    print(f"; from 256 KiB up {geometric_mean(large):.2f}×." if large else ".")


def plot(times: Times, file: Path) -> None:
    """For each kind of buffer, the mean over the operations and places by size, and the range of the cells."""
    from matplotlib import pyplot  # type: ignore[import-not-found, unused-ignore]

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panel = pyplot.subplots(figsize=(7, 3.6))
    for offset, name in enumerate(name for name in OURS if name in times):
        ratios = speed_ups(times, name)
        sizes = sorted({cell[1] for cell in ratios})
        columns = [[ratio for cell, ratio in ratios.items() if cell[1] == size] for size in sizes]
        means = [geometric_mean(column) for column in columns]
        ranges = zip(*((mean - min(column), max(column) - mean) for mean, column in zip(means, columns)))
        positions = [index + (offset - 1) / 12 for index in range(len(sizes))]
        panel.errorbar(positions, means, list(ranges), marker="o", elinewidth=0.7, label=name)
        panel.set_xticks(range(len(sizes)), list(map(size_name, sizes)))
    panel.axhline(1, color="black", linewidth=0.8)
    panel.set(ylabel="speed-up over the fastest MPI", yscale="log", ylim=(0.5, 8))
    panel.set_yticks([0.5, 1, 2, 4, 8], ["0.5×", "1×", "2×", "4×", "8×"])
    panel.minorticks_off()
    panel.legend(loc="upper left")
    figure.savefig(file, bbox_inches="tight", metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a file of JSON lines; new passes are added to those in it")
    parser.add_argument("--peers", type=Path, default=ROOT / "target/peers")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--operations", default=OPERATIONS)
    parser.add_argument("--sizes", default=SIZES, help="in bytes")
    parser.add_argument("--contenders", default="private,ompi5,shared,mpich5,impi", help=", ".join([*OURS, *PEERS]))
    parser.add_argument("--non-blocking", action="store_true", help="start each call and wait for it at once")
    parser.add_argument("--plot", type=Path, help="also draw the speed-ups into this file; it needs matplotlib")
    args = parser.parse_args()
    measure(args)
    times = load(args.results)
    for name in OURS:
        for place in ("near", "far", "") if name in times else ():
            report(times, name, place)
    if args.plot:
        plot(times, args.plot)


if __name__ == "__main__":
    main()
