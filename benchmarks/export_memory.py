"""The peak memory of a merged export, for random bf16 Llamas of growing size.

    python benchmarks/export_memory.py [--layers 1 4 8] [--vocabulary 32000] [--hidden 4096] [--in-memory]

`--layers 32 --vocabulary 128256` has the shape of Llama 3 8B, and needs 30 GiB of disk. `--in-memory` also measures
PEFT's `merge_and_unload`. The target is a peak that does not grow with the number of layers.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MIB = 2**20
SOURCE_SHARD = 5 * 10**9  # as on the Hub


def build(home, layers, vocabulary, hidden):
    import torch
    from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM, LlamaConfig

    from nbkit.export import merging

    config = LlamaConfig(
        vocab_size=vocabulary, hidden_size=hidden, intermediate_size=hidden * 7 // 2, num_hidden_layers=layers,
        num_attention_heads=32, num_key_value_heads=8, dtype="bfloat16",
    )  # fmt: skip
    config.save_pretrained(home / "base")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    merging.SHARD_BYTES = SOURCE_SHARD
    row, empty = (0.02 * torch.randn(4 * hidden)).bfloat16(), model.state_dict()

    def filled(name):
        return row[: empty[name].shape[-1]].expand(empty[name].shape).clone(memory_format=torch.contiguous_format)

    merging.write_shards(home / "base", {name: tensor.nbytes for name, tensor in empty.items()}, filled)
    tuned = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"), low_cpu_mem_usage=True)
    tuned.peft_config["default"].save_pretrained(home / "adapter")
    adapter = {name: 0.02 * torch.randn(t.shape) for name, t in get_peft_model_state_dict(tuned).items()}
    save_file(adapter, home / "adapter/adapter_model.safetensors")
    return {
        "model": sum(file.stat().st_size for file in (home / "base").iterdir()),
        "tensor": 2 * max(vocabulary, config.intermediate_size) * hidden,
    }


def streamed(home):
    """What the export's worker does."""
    from nbkit.export import lora_updates, merging
    from nbkit.export.base_files import BaseFiles

    idle, started = peak(), time.monotonic()
    weights, out = BaseFiles(home / "base"), Path(tempfile.mkdtemp(dir=home))
    skeleton = merging._skeleton(home / "base", trust_remote_code=False, images=False)
    planned = lora_updates.plan_updates(home / "adapter", skeleton, weights)
    merging.write(weights, planned, out, None)
    return {"idle": idle, "peak": peak(), "seconds": time.monotonic() - started}


def in_memory(home):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(home / "base"), home / "adapter")
    model.merge_and_unload().save_pretrained(tempfile.mkdtemp(dir=home))
    return {"peak": peak()}


def peak():
    """The most resident memory so far, mapped files included."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def in_fresh_process(function, home, *numbers):
    command = [sys.executable, __file__, "--call", function.__name__, home, *map(str, numbers)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, nargs="+", default=[1, 4, 8])
    parser.add_argument("--vocabulary", type=int, default=32000)
    parser.add_argument("--hidden", type=int, default=4096)
    parser.add_argument("--in-memory", action="store_true")
    parser.add_argument("--call", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.call:
        name, home, *numbers = args.call
        print(json.dumps(globals()[name](Path(home), *map(int, numbers))))
        return
    print("layers  model MiB  largest tensor MiB  imports MiB  peak MiB  seconds" + "  PEFT peak MiB" * args.in_memory)
    for layers in args.layers:
        with tempfile.TemporaryDirectory(prefix="nbkit-") as home:
            sizes = in_fresh_process(build, home, layers, args.vocabulary, args.hidden)
            found = in_fresh_process(streamed, home)
            line = (
                f"{layers:6}  {sizes['model'] / MIB:9,.0f}  {sizes['tensor'] / MIB:18,.0f}  "
                f"{found['idle'] / MIB:11,.0f}  {found['peak'] / MIB:8,.0f}  {found['seconds']:7.0f}"
            )
            if args.in_memory:
                line += f"  {in_fresh_process(in_memory, home)['peak'] / MIB:13,.0f}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
