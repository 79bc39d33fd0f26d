"""nbkit beside stock TRL, interleaved in one run: same model, pairs, LoRA, precision and cores, and nothing cut.

    make bench DATA=pairs.json [BENCH="--pairs 64 --rounds 5"]

It uses the GPUs if there are any. The sample is seeded, and drawn from the pairs within --within tokens.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
from functools import partial
from pathlib import Path

import nbkit
from nbkit.defaults import DEMO_MODEL
from nbkit.runs import starting
from nbkit.runs.spawning import count_cores

OURS, CACHED = "nbkit", "nbkit, reference cached"
BEST, PRECOMPUTED, TUTORIAL = "TRL, best", "TRL, best, reference precomputed", "TRL, as in tutorials"
RIVALS = ["best", "tutorials"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", default=DEMO_MODEL)
    parser.add_argument("--pairs", type=int, default=8, help="a multiple of --batch-size")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--within", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--methods", nargs="+", default=["dpo", "orpo"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 1])
    parser.add_argument("--threads", type=int, help="for each rank; by default the cores are shared out")
    parser.add_argument("--best", type=int, default=1, help="pairs a batch at TRL's best, as --search finds it")
    parser.add_argument("--against", nargs="*", choices=RIVALS, default=RIVALS, help="with none, nbkit runs alone")
    parser.add_argument("--search", nargs="+", type=int, help="time only TRL, with each of these many pairs a batch")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NBKIT_CACHE"] = scratch
        data, needed = draw_sample(args, Path(scratch) / "sample.jsonl")
        for ranks in args.ranks:
            os.environ["OMP_NUM_THREADS"] = str(args.threads or max(count_cores() // ranks, 1))
            shared = {"model": args.model, "data": data, "batch_size": args.batch_size, "eval_fraction": 0}
            folders = {
                method: starting.open_folder(
                    nbkit.Config(**shared, method=method, output_dir=Path(scratch) / f"{method}-{ranks}")
                ).path
                for method in args.methods
            }
            results = nbkit.launch(race, folders, args, num_processes=ranks)[0]
            for method, timings in results.items():
                print(f"\n{method.upper()}, ranks: {ranks}, threads each: {os.environ['OMP_NUM_THREADS']}\n")
                print(table(timings, args.pairs, needed), flush=True)


def draw_sample(args, path):
    """Write the sample, and return it with the tokens that it needs: each prompt once, and both answers."""
    from transformers import AutoTokenizer

    tokenizer, pairs = AutoTokenizer.from_pretrained(args.model), list(nbkit.load_pairs(args.data))
    random.Random(args.seed).shuffle(pairs)

    def length(messages, **options):
        return len(tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"])

    sample, needed = [], 0
    for pair in pairs:
        whole = [length(pair["prompt"] + pair[side]) for side in ("chosen", "rejected")]
        if max(whole) <= args.within and len(sample) < args.pairs:
            sample.append(pair)
            needed += sum(whole) - length(pair["prompt"], add_generation_prompt=True)
    if len(sample) < args.pairs or args.pairs % args.batch_size:
        raise SystemExit(f"--pairs must be a multiple of --batch-size, and {len(sample)} pairs are short enough.")
    path.write_text("".join(json.dumps(pair) + "\n" for pair in sample))
    print(f"{len(sample)} pairs of {Path(args.data).name}, {needed:,} tokens", flush=True)
    return path, needed


def line_up(folder, args):
    from benchmarks.contenders import run_nbkit, run_trl

    best = partial(run_trl, folder, by_length=True)
    if args.search:
        return {f"TRL, {size} a batch": partial(best, size) for size in args.search}
    entries = {OURS: partial(run_nbkit, folder, cached=False)}
    if "best" in args.against:
        if folder.config().method == "dpo":
            entries[CACHED] = partial(run_nbkit, folder, cached=True)
            entries[PRECOMPUTED] = partial(best, args.best, precompute=True)
        entries[BEST] = partial(best, args.best)
    if "tutorials" in args.against:
        entries[TUTORIAL] = partial(run_trl, folder, 4, checkpointing=True)
    return entries


def race(folders, args):
    """In each rank. Every round runs every contender, so that a slow spell of the machine hits them alike."""
    from benchmarks import contenders, meter

    line_ups = {method: line_up(contenders.prepared(path), args) for method, path in folders.items()}
    meter.keep_freed_memory()  # after the plans, which go by the memory that is free
    results = {}
    for method, entries in line_ups.items():
        results[method] = {name: [] for name in entries}
        for _ in range(args.rounds):
            for name, entry in entries.items():
                results[method][name].append(timing := vars(contenders.measure(entry)))
                if os.environ["RANK"] == "0":
                    print(f"{method}, {name}: {timing['seconds']:.1f} s")
    return results


def table(timings, pairs, needed):
    def seconds(name):
        return statistics.median(timing["seconds"] for timing in timings[name])

    lines = [
        "| | pairs/s (range) | against TRL's best | against tutorials | peak | tokens computed / needed | losses |"
    ]
    lines.append("|---" * 7 + "|")
    for name, rounds in timings.items():
        rates = [pairs / timing["seconds"] for timing in rounds]
        ratios = [f"{seconds(other) / seconds(name):.2f}" if other in timings else "" for other in (BEST, TUTORIAL)]
        cells = [
            name,
            f"{pairs / seconds(name):.3f} ({min(rates):.3f} to {max(rates):.3f})",
            *ratios,
            f"{max(timing['peak'] for timing in rounds) / 2**30:.1f} GiB",
            f"{rounds[0]['tokens'] / needed:.2f}",
            ", ".join(f"{loss:.4f}" for loss in rounds[0]["losses"][:1] + rounds[0]["losses"][1:][-1:]),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    main()
