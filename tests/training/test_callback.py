"""A user's own trainer, reporting through `nbkit.Callback`."""

import nbkit
from tests import tiny


def test_a_trainers_steps_reach_the_panel(tmp_path, capsys):
    def work():
        from transformers import Trainer, TrainingArguments

        rows = [{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}] * 8
        arguments = TrainingArguments(str(tmp_path), max_steps=3, logging_steps=1, save_strategy="no", use_cpu=True)
        Trainer(tiny.model(), arguments, train_dataset=rows, callbacks=[nbkit.Callback()]).train()

    nbkit.launch(work)
    assert "Finished 3 steps" in capsys.readouterr().out
