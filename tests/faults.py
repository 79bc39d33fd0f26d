"""Faults for a rank to suffer. They hook into torch from outside, so the product has no code for tests."""

import contextlib
import itertools
import os
import textwrap

import pytest
import torch


@contextlib.contextmanager
def in_training_passes(action, rank=None):
    """Call `action(number, output)` in each forward pass that learns. It may return another output."""
    numbers = itertools.count(1)

    def hook(module, inputs, output):
        if isinstance(module, torch.nn.Embedding) and module.training and torch.is_grad_enabled():
            return action(next(numbers), output)
        return None

    if rank not in (None, int(os.environ["RANK"])):
        yield
        return
    with torch.nn.modules.module.register_module_forward_hook(hook):
        yield


def out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def on_backward(output, action):
    """An output whose backward pass, the last of the model's, calls `action`."""
    output = output.detach().requires_grad_()
    output.register_hook(action)
    return output.clone()


def stop_at(number):
    """For `train_all`: ask for a stop during the given pass."""

    def around(folder):
        return in_training_passes(lambda seen, _: folder.stop_file.touch() if seen == number else None, rank=0)

    return around


def inject(monkeypatch, folder, code):
    """Run `code` in each rank of the runs that start from now on, just before it joins the others."""
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(_AT_RANK_START.format(code=textwrap.dedent(code)))
    monkeypatch.syspath_prepend(folder)


@contextlib.contextmanager
def stopping_after(steps, folder):
    """The runs that start in this block stop after so many more steps of one micro-batch."""
    code = f"""
        import json, pathlib
        stop = pathlib.Path(json.loads(sys.argv[1])["folder"], "stop")
        during_training(lambda number, _: stop.touch() if number == {steps} else None)
    """
    with pytest.MonkeyPatch.context() as patch:
        inject(patch, folder, code)
        yield


_AT_RANK_START = """
import os, signal, sys, time

def audit(event, args):
    if event == "open" and str(args[0]).endswith(".stack") and "RANK" in os.environ:
        import torch
        from tests import faults
        globals().update(torch=torch, faults=faults, rank=int(os.environ["RANK"]))
        exec({code!r}, globals())

def during_training(action, rank=None):
    global hook
    hook = faults.in_training_passes(action, rank)
    hook.__enter__()

def first_time():
    try:
        open(__file__ + ".done", "x").close()
    except FileExistsError:
        return False
    return True

sys.addaudithook(audit)
"""
