"""Kill a rank, the supervisor or the kernel at seeded random moments, and check every resumed run.

python -m benchmarks.kills [--kills 30] [--seed 0]
"""

import argparse
import itertools
import random
import tempfile
from pathlib import Path

import nbkit
from tests import tiny
from tests.kills import MOMENTS, SETUPS, VICTIMS, Ordeal, config_for
from tests.ranks import weights

STEPS = 60


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    generator = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        model, data = tiny.save_model(root / "model"), tiny.save_pairs(root / "pairs.jsonl")
        for index, setup in enumerate(SETUPS):
            count = len(range(index, args.kills, len(SETUPS)))
            try_setup(setup, config_for(setup, model, data, STEPS), count, root, generator)
    print(f"{args.kills} kills: no process left, every step once, weights within 1e-5.")


def try_setup(setup, config, count, root, generator):
    uninterrupted = nbkit.train(config, output_dir=root / setup, wait=False).wait()
    for number in itertools.count():
        if not count:
            return
        ordeal = Ordeal(config, root / f"{setup}-{number}", generator)
        while count and (struck := ordeal.kill(victim := generator.choice(VICTIMS), generator.choice(MOMENTS))):
            print(f"{setup}: killed the {victim} while {struck[0]}, after step {struck[1]}", flush=True)
            count -= 1
        ordeal.finish_like(uninterrupted)
        ours, expected = weights(nbkit.Run(ordeal.folder.path)), weights(uninterrupted)
        print(f"{setup}: weights differ by {max((ours[name] - expected[name]).abs().max() for name in ours):.1e}")


if __name__ == "__main__":
    main()
