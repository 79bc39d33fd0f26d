"""Two rounds of `make_pairs` with the rule "answer in under 20 words", judged against the untrained model.

Of 160 prompts drawn with seed 0, each round takes 50, and the last 60 are judged by the same rule.

    python -m benchmarks.on_policy pairs.json
"""

import argparse
import tempfile

import nbkit
from nbkit.samples import DEMO_MODEL
from nbkit.verdicts import intervals
from nbkit.verdicts.verdict import cell

ROUNDS, EACH, JUDGED, TOKENS = 2, 50, 60, 64


def brevity(prompt, answer):
    return min(19 - len(answer.split()), 0) if answer else -TOKENS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default=DEMO_MODEL)
    args = parser.parse_args()
    prompts = [pair["prompt"] for pair in nbkit.load_pairs(args.data).sample(ROUNDS * EACH + JUDGED, seed=0)]
    judged, run, untrained = prompts[-JUDGED:], None, None
    with tempfile.TemporaryDirectory() as folder:
        for number in range(ROUNDS):
            pairs = nbkit.make_pairs(run or args.model, prompts[number * EACH :][:EACH], brevity, max_new_tokens=TOKENS)
            fields = {"adapter": run, "data": pairs, "eval_fraction": 0, "output_dir": f"{folder}/{number}"}
            run = nbkit.train(model=args.model, **fields, wait=False).wait()
            answers = run.generate(judged, max_new_tokens=TOKENS)
            untrained = untrained or [brevity(None, one.base.text) for one in answers]
            tuned = [brevity(None, one.tuned.text) for one in answers]
            wins = [
                (1 + (after > before) - (after < before)) / 2 for before, after in zip(untrained, tuned, strict=True)
            ]
            rate = " ".join(cell(intervals.share(wins, range(JUDGED)), ".0%"))
            print(
                f"Round {number + 1}: {pairs!r}. Win rate {rate}; "
                f"short enough: {untrained.count(0)} of {JUDGED} at first, now {tuned.count(0)}.",
                flush=True,
            )


if __name__ == "__main__":
    main()
