"""The hybrid LU solver in each mode and without each optimisation, beside hpcc; in each place; and under new shares.

Its device is PoCL, which is a CPU device, so no figure here says what a card would do.
"""

import argparse
import os
import statistics
import subprocess

from benchmarks import report
from examples.hybrid_lu.options import MODES, THRESHOLD
from testbed import hpl, lu
from testbed.network import Namespace
from testbed.sandbox import Sandbox

BLOCK = 128
HPCC, CPU_ALONE, HYBRID = "hpcc", "the CPU alone, on scipy's BLAS", "hybrid"


def label(result):
    return f"{result['mode']}-centric" + "".join(f", no {name}" for name in result["off"])


def run_hpcc(box, namespace, size, ranks):
    (box.folder / "hpccinf.txt").write_text(hpl.input_file(size, block=BLOCK, ranks=ranks))
    lu.run(box, [*namespace.enter, *lu.command(ranks=ranks, program=["hpcc"])])
    text = (output := box.folder / "hpccoutf.txt").read_text()
    output.unlink()  # it would be appended to
    assert hpl.PASSED.search(text), text
    found = hpl.RESULT.search(text)
    assert list(map(int, found[0].split()[1:5])) == [size, BLOCK, 1, ranks], found[0]
    return {"gflops": float(found[1])}


def speeds(box, options, ranks):
    """For each arm, a result from each round."""
    solve, namespace = lu.on_bare_metal(box), Namespace(box)

    def run(arm, seed):
        flags = ("--size", options.size, "--block", BLOCK, "--seed", seed, "--grid", f"1x{ranks}")
        if arm == HPCC:
            return {arm: run_hpcc(box, namespace, options.size, ranks)} if seed < options.hpcc_repeats else {}
        if arm == CPU_ALONE:  # the second of two, since a process's first solve is slower
            return {arm: solve(*flags, "--sweep", "modes", "--share", 0, "--no-adaptive", ranks=ranks)[1]}
        found = solve(*flags, "--sweep", "each", "--shuffle", ranks=ranks)
        return {label(result): result for result in sorted(found, key=label)}

    by_arm = report.interleaved((HPCC, CPU_ALONE, HYBRID), options.repeats, run).values()
    return {name: [found[name] for found in rounds if found] for rounds in by_arm for name in rounds[0]}


def show_speeds(arms):
    rows = []
    for name, runs in arms.items():
        cells = ["", "", ""]
        if name not in (HPCC, CPU_ALONE):
            whole = arms[f"{runs[0]['mode']}-centric"]
            ratios = [run["gflops"] / other["gflops"] for run, other in zip(runs, whole, strict=True)]
            moved = report.spread(list(map(lu.bytes_moved, runs)), 1e-6, 0)
            cells = [
                report.spread(ratios) if runs[0]["off"] else "",
                moved,
                f"{report.median(runs, 'device_share'):.0%}",
            ]
        rows.append([name, report.spread(report.column(runs, "gflops"), digits=1), *cells])
    report.table(("arm", "Gflop/s", "of all on", "MB moved", "on the device"), rows)


def most_bytes_ratio(arms):
    """Device-centric over CPU-centric, with the same switches: the worst of the medians."""
    moved = {name: statistics.median(map(lu.bytes_moved, runs)) for name, runs in arms.items() if "centric" in name}
    return max(moved[name] / moved[name.replace("device", "cpu")] for name in moved if name.startswith("device"))


def check_places(options, targets):
    rows, worst = [], {}
    for place, prepare in lu.PLACES.items():
        with Sandbox() as box:
            found = prepare(box)("--size", options.place_size, "--block", BLOCK, "--sweep", "each")
        worst[place] = max(report.column(found, "residual"))
        by_mode = [[run["gflops"] for run in found if run["mode"] == mode] for mode in MODES]
        rows.append([place, len(found), f"{worst[place]:.4f}", *(report.spread(one, digits=1) for one in by_mode)])
    report.table(("place", "solves", "largest residual", *(f"{mode}-centric, Gflop/s" for mode in MODES)), rows)
    for place, residual in worst.items():
        targets.check(f"{place}: the largest residual", residual, at_most=THRESHOLD)


def check_shares(options, targets):
    def run(arm, _):
        with Sandbox() as box:
            return lu.shares_around_a_cap(box, *arm)[0]

    arms = report.interleaved([(field, mode) for field in lu.CAPS for mode in MODES], options.share_repeats, run)
    rows = [
        [f"{field} {lu.CAPS[field]}", f"{mode}-centric", *(report.spread(report.column(runs, key)) for key in runs[0])]
        for (field, mode), runs in arms.items()
    ]
    report.table(("cap", "mode", "device's share before", "under the cap", "once it is lifted"), rows)
    for (field, mode), runs in arms.items():
        change = statistics.median(run["capped"] / run["before"] for run in runs)
        bound = {"at_most": 0.5} if field == "gpu.max" else {"at_least": 1.25}
        targets.check(f"{mode}-centric: the device's share under {field} / before", change, **bound)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=2000, help="of the matrix")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2], help="in one row")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--hpcc-repeats", type=int, default=3, help="in the first rounds; its other tests take long")
    parser.add_argument("--place-size", type=int, default=1000, help="of the matrix in each place")
    parser.add_argument("--share-repeats", type=int, default=2, help="of each change of shares")
    options = parser.parse_args()
    if min(options.repeats, options.hpcc_repeats, options.share_repeats, *options.ranks) < 1:
        parser.error("give at least 1 of each repeat, and of ranks")
    if min(options.size, options.place_size) < 2 * BLOCK:
        parser.error(f"give sizes of {2 * BLOCK} or more")
    report.prepare(pin=False)
    linked = subprocess.check_output(["ldd", "/usr/bin/hpcc"], text=True).split()
    print("hpcc's BLAS:", *(os.path.realpath(word) for word in linked if "/libblas" in word or "/libopenblas" in word))
    targets = report.Targets()
    for ranks in options.ranks:
        with Sandbox() as box:
            arms = speeds(box, options, ranks)
        one = arms[CPU_ALONE][0]
        print(f"\nN = {options.size}, 1 × {ranks} ranks, on {one['device']}{', a CPU device' * one['is_cpu_device']}\n")
        show_speeds(arms)
        targets.check("bytes moved, device-centric / CPU-centric, at worst", most_bytes_ratio(arms), at_most=0.99)
    print()
    check_places(options, targets)
    print()
    check_shares(options, targets)
    targets.exit()


if __name__ == "__main__":
    main()
