"""Runs the benchmarks, peers included, and prints the tables of docs/benchmarks.md."""

import argparse
import sys
from pathlib import Path

import whydiff
from benchmarks import engines, lowering, mutation, node_tests, speed
from benchmarks.bench import BenchmarkContext

ON_CPU = (
    speed.measure_startup,
    speed.measure_layerwise,
    speed.measure_healthy,
    speed.measure_growth,
    lowering.measure_lowering,
    lowering.measure_sentences,
    speed.measure_large,
    node_tests.measure_node_tests,
    mutation.measure_mutations,
)
ON_GPU = (engines.measure_accuracy, engines.measure_latency, engines.measure_localising)
ALL = {benchmark.__name__.removeprefix("measure_"): benchmark for benchmark in (*ON_CPU, *ON_GPU)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("directory", type=Path, help="for the models, which take 30 GB")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all that can run of {', '.join(ALL)}")
    parser.add_argument("--peers", default=sys.executable, help="a Python with benchmarks/requirements.txt installed")
    parser.add_argument("--cases", type=Path, help=engines.measure_localising.__doc__)
    parser.add_argument("--jobs", type=int, default=4, help="how many engines to build at once")
    args = parser.parse_args()
    if unknown := set(args.names) - set(ALL):
        parser.error(f"no benchmark is called {min(unknown)}")
    chosen = [ALL[name] for name in args.names] or [*ON_CPU, *(ON_GPU if whydiff.survey()[0].available else ())]
    args.directory.mkdir(exist_ok=True)
    for benchmark in chosen:
        needs_cases = benchmark is engines.measure_localising and args.cases is None
        result = (
            "Skipped: give --cases."
            if needs_cases
            else benchmark(BenchmarkContext(args.directory, args.peers, args.cases, args.jobs))
        )
        print(f"## {benchmark.__name__.removeprefix('measure_')}\n\n{result}\n", flush=True)


if __name__ == "__main__":
    main()
