"""nbkit on two ranks against one, with a core or a GPU for each rank.

    python -m benchmarks.scaling pairs.json [--rounds 5]

Every round launches one rank and then two, so that a slow spell of the machine hits them alike.
"""

import os
import tempfile
from collections import defaultdict
from pathlib import Path

import nbkit
from benchmarks.figures import rate, speed_up
from benchmarks.sample import draw_sample, open_folders, parser_for


def main():
    args, seconds = parser_for(__doc__).parse_args(), defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(NBKIT_CACHE=scratch, OMP_NUM_THREADS="1")
        data, _ = draw_sample(args, Path(scratch) / "sample.jsonl")
        for turn in range(args.rounds):
            for ranks in (1, 2):
                folders = open_folders(args, data, Path(scratch) / f"{turn}-{ranks}")
                for method, taken in nbkit.launch(time_each, folders, num_processes=ranks)[0].items():
                    seconds[method, ranks].append(taken)
                    print(f"{method}, ranks: {ranks}: {taken:.1f} s", flush=True)
    print("\n| | one rank, pairs/s | two ranks, pairs/s | ratio |\n|---|---|---|---|")
    for method in args.methods:
        one, two = seconds[method, 1], seconds[method, 2]
        print(f"| {method.upper()} | {rate(args.pairs, one)} | {rate(args.pairs, two)} | {speed_up(two, one)} |")


def time_each(paths):
    """In each rank."""
    from benchmarks import contenders, meter

    folders = {method: contenders.prepared(path) for method, path in paths.items()}
    meter.keep_freed_memory()  # after the plans, which go by the memory that is free
    return {method: contenders.run_nbkit(folder, cached=False).seconds for method, folder in folders.items()}


if __name__ == "__main__":
    main()
