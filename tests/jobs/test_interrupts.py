"""Interrupting the process that watches a run. test_kernel.py does the same in a real kernel."""

import nbkit
from nbkit.ui.panel.plain_progress import TextView


def test_an_interrupt_saves_and_stops_the_run(tiny_model, pairs_file, tmp_path, monkeypatch):
    interrupted = []

    def interrupt_once(view):
        if not interrupted and len(nbkit.Run(tmp_path / "run").metrics) >= 2:
            interrupted.append(True)
            raise KeyboardInterrupt

    monkeypatch.setattr(TextView, "refresh", interrupt_once)
    run = nbkit.train(model=tiny_model, data=pairs_file, max_steps=100_000, output_dir=tmp_path / "run")
    assert run.status == "stopped"
    assert (run.adapter_dir / "adapter_model.safetensors").exists()
