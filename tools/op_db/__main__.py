"""Counts PyTorch's operators by how their samples fare in the back end. It fails on any fault."""

import argparse
import collections
import json
import sys
from pathlib import Path

from tools.op_db.runs import Settings
from tools.op_db.verdicts import Verdict
from tools.op_db.workers import sweep


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m tools.op_db", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="regular expressions for whole names; by default, every operator")
    add("--dtype", help="such as int64, bool or bfloat16")
    add("--device", help="Cubelet's device; the tensors are on the host")
    add("--samples", type=int, help="the most for one operator")
    add("--skip", type=int, help="take the samples this far after the usual ones")
    add("--backward", action="store_true", help="compare gradients too")
    add("--dynamic", action="store_true", help="trace with symbolic sizes")
    add(
        "--inputs",
        choices=("samples", "strided", "references", "errors"),
        help="or the same with gaps, PyTorch's harder ones, or those that must raise an error",
    )
    add("--part", type=int, nargs=2, default=(1, 1), metavar=("K", "N"), help="every Nth operator")
    add("--output", type=Path, help="a line of JSON for each operator; those in it are not rerun")
    add("--retry", action="store_true", help="rerun those in it that did not pass")
    parser.set_defaults(**vars(Settings()))
    return parser.parse_args(arguments)


def main(arguments=None):
    given = parse(arguments)
    settings = Settings(**{name: getattr(given, name) for name in Settings.__annotations__})
    lines = given.output.read_text().splitlines() if given.output and given.output.exists() else []
    records = {each["name"]: each for each in map(json.loads, lines)}
    if any(each["settings"] != vars(settings) for each in records.values()):
        sys.exit(f"{given.output} was written with other options")
    retried = (Verdict.FALLBACK, Verdict.FAILURE, Verdict.WRONG) if given.retry else ()
    done = {name for name, each in records.items() if each["verdict"] not in retried}
    for found in sweep(settings, "|".join(given.names) or ".*", done, given.part):
        records[found["name"]] = found
        if given.output:
            with given.output.open("a") as file:
                print(json.dumps(found | {"settings": vars(settings)}), file=file)
        if found["reasons"]:
            reasons = (f"[{k}] {text}" for text, k in found["reasons"].items())
            print(f"{found['verdict']}: {found['name']}", *reasons, sep="\n    ", flush=True)
    verdicts = collections.Counter(each["verdict"] for each in records.values() if each["verdict"])
    samples = sum(
        (collections.Counter(x["samples"]) for x in records.values()), collections.Counter()
    )
    print(f"{'':36}{'operators':>10}{'samples':>10}")
    for verdict in Verdict:
        print(f"{verdict:36}{verdicts[verdict]:10}{samples[verdict]:10}")
    print(f"{'all':36}{verdicts.total():10}{samples.total():10}")
    return bool(verdicts[Verdict.WRONG] or verdicts[Verdict.FAILURE] or not verdicts)


if __name__ == "__main__":
    sys.exit(main())
