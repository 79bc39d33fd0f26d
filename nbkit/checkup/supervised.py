"""One run started as `nbkit.train` starts it. Its launcher imports the libraries before it forks, which can spoil CUDA,
and no run inside a shared launch goes that way."""

from pathlib import Path

from nbkit.checkup.findings import Finding
from nbkit.checkup.launches import cause_of_failure, offline
from nbkit.config import Config
from nbkit.errors import NbkitError
from nbkit.formatting import format_duration
from nbkit.jobs import starting

_PATIENCE = 420  # seconds; the supervisor names a stall after 300


def supervised_run(scratch: Path, ranks: int) -> Finding:
    model = scratch / "tiny"  # as the trials left it, since making one needs torch
    if not model.exists():
        return "skip", "Not run, since the ranks made no model."
    pairs = [{"prompt": f"{n} + 1?", "chosen": f"{n + 1}, I think.", "rejected": "NO"} for n in range(16)]
    config = Config(
        model=model, data=pairs, output_dir=scratch / "supervised", num_processes=ranks, engine="packed",
        precision="fp16", max_steps=4, learning_rate=1e-3, eval_fraction=0.25,
    )  # fmt: skip
    try:
        with offline():
            job = starting.relaunch(starting.open_folder(config))
    except NbkitError as error:
        return "FAIL", str(error)
    try:
        status = job.wait(_PATIENCE)
    finally:
        job.kill()
    if status == "running":
        return "FAIL", f"It was still {job.progress.phase} after {format_duration(_PATIENCE)}."
    if status != "finished":
        return "FAIL", cause_of_failure(job)
    before, *_, after = (row["eval_loss"] for row in job.progress.evaluations)
    text = f"ORPO in fresh processes, as `nbkit.train` runs it: held-out loss {before:.3f} to {after:.3f}."
    return ("ok", text) if after < before else ("FAIL", f"{text}\nThe model did not learn.")
