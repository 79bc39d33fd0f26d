"""nbkit beside stock TRL, interleaved in one run: same model, pairs, LoRA, precision and cores, and nothing cut.

    make bench DATA=pairs.json [BENCH="--pairs 64 --rounds 5"]

It uses the GPUs if there are any. The published figures follow this protocol, with seed 0, two ranks, `--against best`
and `--rounds 2`, or three for the hybrid. Each is run once on the finished code, and every result is reported.

    memory-bound   --scaled --capped --checkpointing --pairs 24 --methods dpo orpo
    memory free    --scaled --pairs 24 --methods dpo orpo
    short pairs    --methods dpo orpo sft
    a hybrid       --hybrid --methods dpo orpo

TRL's best is settled beforehand. It has one pair a batch, which pads least, unless one round of `--search 1 2` on the
memory-free case with ORPO finds two faster. Under the cap, `--search 1 --count` shows whether it fits without
checkpointing. If it fits in no way, it runs with checkpointing all the same. Matrix FLOPs and peaks come from a further
round with `--count`, which is not timed.
"""

import importlib.util
import os
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import nbkit
from benchmarks import sample
from benchmarks.figures import rate, speed_up
from nbkit.formatting import MIB
from nbkit.planning.plan import Plan
from nbkit.store.folder import RunFolder
from nbkit.system.gpus import read_gpus
from nbkit.system.host import count_cores

OURS, CACHED = "nbkit", "nbkit, reference cached"
BEST, PRECOMPUTED, TUTORIAL = "TRL, best", "TRL, best, reference precomputed", "TRL, as in tutorials"
PACKING, UNSLOTH = "TRL, packing", "Unsloth"
RIVALS = ["best", "cached", "tutorials", "unsloth"]


def main():
    parser = sample.parser_for(__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 1])
    parser.add_argument("--threads", type=int, help="for each rank; by default the cores are shared out")
    parser.add_argument("--best", type=int, default=1, help="pairs a batch at TRL's best, as --search finds it")
    parser.add_argument("--checkpointing", action="store_true", help="TRL's best needs it, as --search finds")
    parser.add_argument("--against", nargs="*", choices=RIVALS, default=RIVALS, help="with none, nbkit runs alone")
    parser.add_argument("--hybrid", action="store_true", help="a random hybrid with --model's tokenizer, in its place")
    parser.add_argument("--scaled", action="store_true", help="a scaled Llama 8B, on lengths from the whole file")
    parser.add_argument("--capped", action="store_true", help="with --scaled: memory binds as a T4's does on 8B")
    parser.add_argument("--count", action="store_true", help="count FLOPs and peaks in one round, and time nothing")
    parser.add_argument("--search", nargs="+", type=int, help="run only TRL, with each of these many pairs a batch")
    args = parser.parse_args()
    if args.capped and not args.scaled:
        parser.error("--capped needs --scaled")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NBKIT_CACHE"] = scratch
        data, needed = set_up(args, Path(scratch))
        for ranks in args.ranks:
            os.environ["OMP_NUM_THREADS"] = str(args.threads or max(count_cores() // ranks, 1))
            folders = sample.open_folders(args, data, Path(scratch) / str(ranks))
            results, least = nbkit.launch(race, folders, args, num_processes=ranks)[0]
            if "unsloth" in args.against and not (args.count or args.search):
                add_unsloth(results, folders, args, ranks)
            for method, timings in results.items():
                print(f"\n{method.upper()}, ranks: {ranks}, threads each: {os.environ['OMP_NUM_THREADS']}\n")
                plan = Plan.load(RunFolder(folders[method]).plan_file)
                if args.count:
                    print(counts(timings, least[method], plan), flush=True)
                else:
                    print(table(timings, args.pairs, needed[method == "sft"], plan), flush=True)


def set_up(args, scratch):
    """Settle `args.model` and `args.room`, and return the sample."""
    args.room = None
    if not args.scaled:
        args.model = sample.save_hybrid(args.model, scratch / "hybrid") if args.hybrid else args.model
        return sample.draw_sample(args, scratch / "sample.jsonl")
    from nbkit.checkup.random_models import save_llama

    lengths = sample.file_lengths(args)
    if args.capped:
        args.room = sample.scaled_room(sample.on_a_t4(lengths, "orpo", scratch / "8B"))
    save_llama(scratch / "scaled", **sample.SCALED)
    args.model = str(scratch / "scaled")
    return sample.scaled_sample(args, lengths, scratch / "sample.jsonl")


def line_up(folder, args):
    from benchmarks.contenders import run_nbkit, run_trl

    best = partial(run_trl, folder, by_length=True, checkpointing=args.checkpointing)
    if args.search:
        return {
            f"TRL, {size} a batch{', checkpointing' * on}": partial(best, size, checkpointing=on)
            for size in args.search
            for on in ([False, True] if args.capped else [False])
        }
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


def race(paths, args):
    """In each rank. Every round runs every contender, so that a slow spell of the machine hits them alike."""
    from benchmarks import contenders, meter

    folders = {method: contenders.prepared(path, args.room) for method, path in paths.items()}
    if not args.count:
        meter.keep_freed_memory()  # after the plans, which go by the memory that is free
    measure, results = contenders.count if args.count else contenders.measure, {}
    for method, folder in folders.items():
        entries = line_up(folder, args)
        results[method] = {name: [] for name in entries}
        for _ in range(1 if args.count else args.rounds):
            for name, entry in entries.items():
                results[method][name].append(timing := vars(measure(entry)))
                if os.environ["RANK"] == "0":
                    print(f"{method}, {name}: {timing['seconds']:.1f} s")
    return results, {method: contenders.least_flops(folder) for method, folder in folders.items() if args.count}


def add_unsloth(results, folders, args, ranks):
    if ranks > 1 or not read_gpus() or not importlib.util.find_spec("unsloth"):
        print("Unsloth did not run: it needs to be installed, a GPU and `--ranks 1`.")
        return
    for method, rounds in nbkit.launch(race_unsloth, folders, args, num_processes=1)[0].items():
        results[method][UNSLOTH] = rounds


def race_unsloth(paths, args):
    """In a launch of its own, since importing it changes TRL and transformers for everyone."""
    importlib.import_module("unsloth")
    from benchmarks import contenders

    entries = {method: partial(contenders.run_unsloth, RunFolder(path), args.best) for method, path in paths.items()}
    return {method: [vars(contenders.measure(entry)) for _ in range(args.rounds)] for method, entry in entries.items()}


def table(timings, pairs, needed, plan):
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
    if OURS in seconds and plan.seconds:
        taken = median(seconds[OURS])
        lines.append(f"\nPlanned {plan.seconds:.1f} s, and took {taken:.1f} s: {plan.seconds / taken - 1:+.0%}.")
    return "\n".join(lines)


def counts(timings, least, plan):
    lines = ["| | matrix FLOPs / least | peak MiB |", "|---|--:|--:|"]
    lines += [f"| {name} | {one['flops'] / least:.3f} | {one['peak'] / MIB:,.0f} |" for name, (one,) in timings.items()]
    return "\n".join([*lines, f"\nPlanned {plan.peak_bytes / MIB:,.0f} MiB of {plan.capacity_bytes / MIB:,.0f}."])


if __name__ == "__main__":
    main()
