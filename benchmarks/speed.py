"""nbkit beside stock TRL, interleaved in one run: same model, pairs, LoRA, precision and cores, and nothing cut.

    make bench DATA=pairs.json [BENCH="--pairs 64 --rounds 5"]

It uses the GPUs if there are any.
"""

import os
import tempfile
from functools import partial
from pathlib import Path

import nbkit
from benchmarks.figures import rate, speed_up
from benchmarks.sample import draw_sample, open_folders, parser_for, save_hybrid
from nbkit.jobs.spawning import count_cores

OURS, CACHED = "nbkit", "nbkit, reference cached"
BEST, PRECOMPUTED, TUTORIAL = "TRL, best", "TRL, best, reference precomputed", "TRL, as in tutorials"
PACKING = "TRL, packing"
RIVALS = ["best", "cached", "tutorials"]


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 1])
    parser.add_argument("--threads", type=int, help="for each rank; by default the cores are shared out")
    parser.add_argument("--best", type=int, default=1, help="pairs a batch at TRL's best, as --search finds it")
    parser.add_argument("--against", nargs="*", choices=RIVALS, default=RIVALS, help="with none, nbkit runs alone")
    parser.add_argument("--hybrid", action="store_true", help="a random hybrid with --model's tokenizer, in its place")
    parser.add_argument("--search", nargs="+", type=int, help="time only TRL, with each of these many pairs a batch")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NBKIT_CACHE"] = scratch
        if args.hybrid:
            args.model = save_hybrid(args.model, Path(scratch) / "hybrid")
        data, needed = draw_sample(args, Path(scratch) / "sample.jsonl")
        for ranks in args.ranks:
            os.environ["OMP_NUM_THREADS"] = str(args.threads or max(count_cores() // ranks, 1))
            folders = open_folders(args, data, Path(scratch) / str(ranks))
            results = nbkit.launch(race, folders, args, num_processes=ranks)[0]
            for method, timings in results.items():
                print(f"\n{method.upper()}, ranks: {ranks}, threads each: {os.environ['OMP_NUM_THREADS']}\n")
                print(table(timings, args.pairs, needed[method == "sft"]), flush=True)


def line_up(folder, args):
    from benchmarks.contenders import run_nbkit, run_trl

    best = partial(run_trl, folder, by_length=True)
    if args.search:
        return {f"TRL, {size} a batch": partial(best, size) for size in args.search}
    entries = {OURS: partial(run_nbkit, folder, cached=False)}
    if "cached" in args.against and folder.config().method == "dpo":
        entries[CACHED] = partial(run_nbkit, folder, cached=True)
        entries[PRECOMPUTED] = partial(best, args.best, precompute_ref_log_probs=True)
    if "best" in args.against:
        entries[BEST] = partial(best, args.best)
        if folder.config().method == "sft":
            entries[PACKING] = partial(run_trl, folder, 1, packing=True, max_length=args.within)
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
    seconds = {name: [timing["seconds"] for timing in rounds] for name, rounds in timings.items()}
    lines = [
        "| | pairs/s | times TRL's best | times tutorials | times packing | peak | tokens computed / needed | losses |"
    ]
    lines.append("|---" * 8 + "|")
    for name, rounds in timings.items():
        rivals = [seconds.get(other) if other != name else None for other in (BEST, TUTORIAL, PACKING)]
        cells = [
            name,
            rate(pairs, seconds[name]),
            *(speed_up(seconds[name], rival) if rival else "" for rival in rivals),
            f"{max(timing['peak'] for timing in rounds) / 2**30:.1f} GiB",
            f"{rounds[0]['tokens'] / needed:.2f}",
            ", ".join(f"{loss:.4f}" for loss in rounds[0]["losses"][:1] + rounds[0]["losses"][1:][-1:]),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    main()
