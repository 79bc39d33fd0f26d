"""`run.evaluate()` on 100 pairs, beside another checkout's, as a user waits for it: from the call to the result.

python -m benchmarks.evaluating pairs.json OTHER_CHECKOUT
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.figures import speed_up
from benchmarks.learning import sample
from nbkit.samples import DEMO_MODEL

TRAIN = """
import nbkit, sys
_, model, data, seed = sys.argv
nbkit.train(model=model, data=data, max_steps=1, eval_fraction=0, seed=seed, output_dir=seed)
"""
EVALUATE = """
import nbkit, sys, time
started = time.perf_counter()
nbkit.Run(sys.argv[1]).evaluate(sys.argv[2])
print(time.perf_counter() - started)
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("other", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        home, ours = Path(name), Path(__file__).parents[1]

        def python(checkout, cache, *command):
            env = os.environ | {"PYTHONPATH": str(checkout), "NBKIT_CACHE": str(home / cache)}
            return subprocess.check_output(
                [sys.executable, "-c", *command], cwd=home, env=env, stderr=subprocess.DEVNULL
            )

        for file, pairs in zip(("trained.json", "judged.json"), sample(args.data), strict=True):
            (home / file).write_text(json.dumps(pairs))
        for run in ("1", "2"):
            python(args.other.resolve(), "cache", TRAIN, DEMO_MODEL, "trained.json", run)
        seconds = {"the other checkout": [], "nothing cached": [], "the base's scores cached": []}
        for number in range(args.rounds):
            turns = ((args.other.resolve(), "1"), (ours, "1"), (ours, "2"))
            for times, (checkout, run) in zip(seconds.values(), turns, strict=True):
                times.append(float(python(checkout, f"cache-{number}", EVALUATE, run, "judged.json")))
        for title, times in seconds.items():
            print(f"{title}: {median(times):.1f} s, {speed_up(times, seconds['the other checkout'])} times as fast")


if __name__ == "__main__":
    main()
