"""The seeded sample that the speed benchmarks train on, drawn from the pairs within --within tokens."""

import argparse
import json
import random
from pathlib import Path

import nbkit
from nbkit.jobs import starting
from nbkit.samples import DEMO_MODEL


def parser_for(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", default=DEMO_MODEL)
    parser.add_argument("--pairs", type=int, default=8, help="a multiple of --batch-size")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--within", type=int, default=512, help="the most tokens in a prompt and one answer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--methods", nargs="+", default=["dpo", "orpo", "sft"])
    return parser


def save_hybrid(tokenizer_of, folder):
    """Built as Qwen3.5 0.8B is, at half its width and a third of its depth. Time does not depend on the values."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_of)
    config = AutoConfig.for_model(
        "qwen3_5_text", vocab_size=len(tokenizer), hidden_size=512, intermediate_size=1792, num_hidden_layers=8,
        num_attention_heads=4, num_key_value_heads=1, linear_num_key_heads=8, linear_num_value_heads=8,
        tie_word_embeddings=True,
    )  # fmt: skip
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def draw_sample(args, path):
    """Write the sample, and return it with the tokens that it needs: with both answers, and with the chosen alone."""
    from transformers import AutoTokenizer

    tokenizer, pairs = AutoTokenizer.from_pretrained(args.model), list(nbkit.load_pairs(args.data))
    random.Random(args.seed).shuffle(pairs)

    def length(messages, **options):
        return len(tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"])

    sample, needed, chosen = [], 0, 0
    for pair in pairs:
        whole = [length(pair["prompt"] + pair[side]) for side in ("chosen", "rejected")]
        if max(whole) <= args.within and len(sample) < args.pairs:
            sample.append(pair)
            needed += sum(whole) - length(pair["prompt"], add_generation_prompt=True)
            chosen += whole[0]
    if len(sample) < args.pairs or args.pairs % args.batch_size:
        raise SystemExit(f"--pairs must be a multiple of --batch-size, and {len(sample)} pairs are short enough.")
    path.write_text("".join(json.dumps(pair) + "\n" for pair in sample))
    print(f"{len(sample)} pairs of {Path(args.data).name}, {needed:,} tokens", flush=True)
    return path, (needed, chosen)


def open_folders(args, data, root):
    """A run folder for each method."""
    shared = {"model": args.model, "data": data, "batch_size": args.batch_size, "eval_fraction": 0}
    configs = {method: nbkit.Config(**shared, method=method, output_dir=root / method) for method in args.methods}
    return {method: starting.open_folder(config).path for method, config in configs.items()}
