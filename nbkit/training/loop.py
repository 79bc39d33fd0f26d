"""The packed engine's training loop.

It is not a `transformers.Trainer`, whose data loader, wrapper, backward pass, loss scaler and checkpoints it would all
have to replace. Optimisers, schedules and trackers still come from TrainingArguments.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from peft.helpers import disable_input_dtype_casting
from transformers import TrainingArguments

from nbkit.config import method_of
from nbkit.data.example import Tokens
from nbkit.data.tokenize.prepared import examples_in, load_split, part_lengths
from nbkit.errors import PairTooLong
from nbkit.training import collectives
from nbkit.training.arguments import build_arguments, total_steps
from nbkit.training.batches import step_indices
from nbkit.training.optimizers import build_schedule, set_learning_rate
from nbkit.training.packed.attention import packed_attention_in
from nbkit.training.passes import Passes
from nbkit.training.result import save_result
from nbkit.training.session import Session
from nbkit.training.strategies.ddp import Replicas
from nbkit.training.strategies.weights import Weights
from nbkit.training.trackers import Trackers

_GROUP = 256  # pairs whose reference scores are computed and stored at a time


def train(session: Session, model: Any, shards: Weights | None = None) -> None:
    # PEFT would copy each adapter's input to fp32, only for autocast to copy it back and keep that copy.
    with packed_attention_in(model), disable_input_dtype_casting(model, active=session.settings.precision != "fp32"):
        Loop(session, model, shards).run()


class Loop:
    def __init__(self, session: Session, model: Any, shards: Weights | None = None) -> None:
        self.session, self.config, self.model = session, session.config, model
        self.data = load_split(session.folder.data, "train")
        self.held_out = load_split(session.folder.data, "eval")
        self.steps = total_steps(self.config, len(self.data))
        self.arguments = build_arguments(TrainingArguments, self.config, session.folder, self.steps)
        self.weights = shards or Replicas(model, self.arguments, session.settings.precision)
        self.schedule = build_schedule(self.weights.optimizer, self.arguments)
        self.passes = Passes(session, model, self.weights)
        self.trackers = Trackers(self.arguments, model)
        self.step = self.saved_step = session.first_step

    def run(self) -> None:
        session = self.session
        session.begin(self.steps)
        if session.settings.probe:
            self._probe()
        if method_of(self.config).has_reference and not self.config.lora_r:
            self._score_reference()
        if session.resumed:
            self.weights.load(session.resumed.path)
        else:
            self._evaluate()
        try:
            self._train()
        except PairTooLong:
            if self.step > self.saved_step:
                self._save_checkpoint()
                save_result(session, self.model, self.weights.whole_weights())
            raise
        save_result(session, self.model, self.weights.whole_weights())
        if not session.stopped:
            self._evaluate()
        self.trackers.close()

    def _train(self) -> None:
        session = self.session
        every = self.arguments.eval_steps or 0
        every = math.ceil(every * self.steps) if every < 1 else every  # TrainingArguments also takes a share
        session.start_training()
        while self.step < self.steps and not session.stopped:
            self._take_step()
            if self.step == session.first_step + 1:
                session.reporter.measure(self.model, self.weights.optimizer)
            if session.should_save(self.step):
                self._save_checkpoint()
            if every and self.step % every == 0 and self.step < self.steps and not session.stopped:
                self._evaluate()
                session.start_training()

    def _take_step(self) -> None:
        step = self.step + 1
        examples = _examples(self.data, self._indices(step))
        rate = set_learning_rate(self.schedule, self.step)
        while True:  # after an fp16 overflow the step is done again at a lower scale, so that its pairs are not lost
            torch.manual_seed(hash((self.config.seed, step, collectives.rank())) % 2**63)  # LoRA's dropout
            metrics = self.passes.train(examples)
            norm = self.weights.update()
            if math.isfinite(norm) or not math.isfinite(metrics["loss"]) or self.weights.loss_scale <= 1:
                break
        epoch = step / math.ceil(len(self.data) / self.config.batch_size)
        metrics |= {"grad_norm": norm, "learning_rate": rate, "epoch": epoch}
        self.session.log_step(step, metrics, tokens=sum(example.size for example in examples))
        self.session.check_finite(step, metrics["loss"], math.isfinite(norm))
        self.trackers.log(step, metrics)
        self.step = step

    def _indices(self, step: int) -> list[int]:
        return step_indices(step, len(self.data), self.config.batch_size, self.config.seed)

    def _indices_ahead(self) -> list[int]:
        """Every training pair that the remaining steps use."""
        last = min(self.steps, self.step + 2 * math.ceil(len(self.data) / self.config.batch_size))
        return sorted({index for step in range(self.step, last) for index in self._indices(step + 1)})

    def _probe(self) -> None:
        """Try the most that a step can ask, so that a run that cannot fit fails in its first minute."""
        self.session.reporter.phase("probing")
        ahead = np.array(self._indices_ahead(), dtype=int)
        longest = ahead[np.argsort(-part_lengths(self.data).sum(axis=0)[ahead])]
        if len(longest):
            share = math.ceil(self.config.batch_size / collectives.world_size())
            self.passes.try_out(_examples(self.data, longest[:share]))

    def _score_reference(self) -> None:
        self.session.reporter.phase("scoring")
        for data, indices in ((self.data, self._indices_ahead()), (self.held_out, range(len(self.held_out or ())))):
            for start in range(0, len(indices), _GROUP):
                self.passes.score_reference(_examples(data, indices[start : start + _GROUP]))

    def _evaluate(self) -> None:
        if self.held_out:
            self.session.reporter.phase("evaluating")
            found = self.passes.evaluate(_examples(self.held_out, range(len(self.held_out))), untrained=self.step == 0)
            metrics = {f"eval_{name}": value for name, value in found.items()}
            self.session.log_evaluation(self.step, metrics)
            self.trackers.log(self.step, metrics)

    def _save_checkpoint(self) -> None:
        draft = self.session.open_checkpoint(self.weights.checkpoint_size)
        self.weights.save(draft)
        self.session.commit_checkpoint(self.step, draft)
        self.saved_step = self.step


def _examples(data: Any, indices: Iterable[int]) -> list[Tokens]:
    return examples_in(data[[int(index) for index in indices]])
