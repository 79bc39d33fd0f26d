"""Runs to work on, and the same models through plain transformers and PEFT to check against."""

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from nbkit.store.event_log import EventWriter
from nbkit.store.events import End
from nbkit.store.folder import RunFolder
from nbkit.store.progress import Progress
from tests.ranks import train_all

IDS = torch.arange(3, 43).reshape(2, 20)


def train(configs, around=None):
    outcomes = train_all(configs, 2, around)
    for outcome in outcomes.values():  # the supervisor's last word, which `train_all` has none to say
        progress = Progress(folder := RunFolder(outcome.run))
        progress.update()
        EventWriter(folder, "supervisor", progress.last_attempt).write(End(status=outcome.status or "failed"))
    return outcomes


def plain(model, adapter=None, kind=AutoModelForCausalLM):
    loaded = kind.from_pretrained(model, dtype=torch.float32)
    return (PeftModel.from_pretrained(loaded, adapter) if adapter else loaded).eval()


def sides(run):
    """The model that `run` started from, and the one that it made."""
    config = run.config
    before = plain(config.model, config.adapter and RunFolder(config.adapter).adapter)
    return before, plain(config.model, run.adapter_dir) if config.lora_r else plain(run.adapter_dir)


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits
