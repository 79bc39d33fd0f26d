"""Running a set of pairs through the model, across the ranks, within the memory that there is."""

import contextlib
import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nbkit.errors import RunError
from nbkit.files import cache_dir
from nbkit.training import collectives, memory
from nbkit.training.packed.fused_lora import fused_lora_in
from nbkit.training.packed.losses import Objective, Totals
from nbkit.training.packed.offloading import Offloader
from nbkit.training.packed.packing import Pair, pack
from nbkit.training.packed.reference import ScoreCache, StartingWeights
from nbkit.training.packed.replicas import Weights
from nbkit.training.packed.schedule import deal, micro_batches
from nbkit.training.recomputation import set_recomputation
from nbkit.training.session import Session

_FILLER = [Pair([1], [2], [3])]  # run with no weight, by a sharded rank that has fewer micro-batches than another


class PairTooLong(RunError):
    """Raised on every rank at once, with the weights intact, so that the run can still be saved."""


class Passes:
    def __init__(self, session: Session, model: Any, weights: Weights) -> None:
        self.session, self.model, self.weights = session, model, weights
        self.objective = Objective(session.config)
        self.settings = session.settings  # this rank's own: running out of memory makes them leaner
        self.device = collectives.device()
        self._offloader = Offloader(model.config.get_text_config().hidden_size, self.device)
        self._current: Sequence[Pair] = []
        set_recomputation(model, self.settings.recompute)
        if self.objective.needs_reference:
            kind = f"{self.settings.quantization}-{self.settings.precision}-{self.device.type}"
            self.cache = ScoreCache(cache_dir(f"reference/{session.files.identity}-{kind}"))
            continued = weights if session.files.adapter else None
            self.start = StartingWeights(model, continued) if session.config.lora_r else None

    def train(self, pairs: Sequence[Pair]) -> dict[str, float]:
        """Accumulate the gradients of one step, and return its metrics."""
        return self._measure(pairs, learn=True)

    def evaluate(self, pairs: Sequence[Pair], untrained: bool) -> dict[str, float]:
        return self._measure(pairs, learn=False, untrained=untrained)

    def score_reference(self, pairs: Sequence[Pair]) -> None:
        """With full tuning, score `pairs` while the weights are still the reference. Every rank learns every score."""
        self.cache.refresh()
        known = collectives.gather([pair in self.cache for pair in pairs])
        missing = [pair for pair, *has in zip(pairs, *known, strict=True) if not all(has)]

        def work(batches: list[list[Pair]]) -> Tensor:
            self._fill_cache(batches)
            return torch.zeros(0)

        self._on_all_ranks(missing, work)
        share = deal(missing, collectives.world_size())[collectives.rank()]
        for theirs, scores in collectives.gather((share, self.cache.get(share))):
            if theirs:
                self.cache.add(theirs, scores)

    def try_out(self, pairs: Sequence[Pair]) -> None:
        """Run the fullest micro-batch of `pairs` forward and backward on every rank, and change nothing."""

        def work(_: object) -> Tensor:
            batches = micro_batches(pairs, self.settings.token_budget)
            self._current = batch = max(batches, key=lambda batch: sum(pair.tokens for pair in batch))
            # Adam's moments do not exist until the first update.
            missing = 0 if self.weights.optimizer.state else self.weights.moments_size
            stand_in = torch.empty(missing, dtype=torch.uint8, device=self.device)
            self.model.train()
            self.weights.backward(0 * self._score(batch)[0].sum())
            del stand_in
            return torch.zeros(0)

        self._on_all_ranks([], work)
        self.weights.discard_gradients()

    def _measure(self, pairs: Sequence[Pair], learn: bool, untrained: bool = False) -> dict[str, float]:
        totals = self.objective.totals(pairs)

        def work(batches: list[list[Pair]]) -> Tensor:
            if self.objective.needs_reference and self.start and not untrained:
                self._fill_cache(batches)
            self.model.train(learn)
            sums = torch.zeros(len(self.objective.metric_names), dtype=torch.float64, device=self.device)
            with torch.set_grad_enabled(learn):
                for batch in batches:
                    sums += self._micro_batch(batch, totals, untrained)
            return sums

        sums = self._on_all_ranks(pairs, work, len(self.objective.metric_names))
        return dict(zip(self.objective.metric_names, sums, strict=True))

    def _micro_batch(self, batch: list[Pair], totals: Totals, untrained: bool) -> Tensor:
        sums, lengths = self._score(batch)
        reference = None
        if self.objective.needs_reference and (untrained or batch is _FILLER):
            reference = sums[:2].detach()  # the model is its own reference
            if batch is not _FILLER:
                self.cache.add(batch, reference)
        elif self.objective.needs_reference:
            reference = self.cache.get(batch).to(self.device, non_blocking=True)
        terms = torch.stack(list(self.objective.terms(sums, lengths, reference, totals).values()))
        terms = terms * (batch is not _FILLER)
        if torch.is_grad_enabled():
            self.weights.backward(terms[self.objective.metric_names.index("loss")])
        return terms.detach()

    def _score(self, batch: Sequence[Pair]) -> tuple[Tensor, Tensor]:
        self._current = batch
        self.session.reporter.pulse()
        row = pack(batch, self.objective.scores_prompts, self.device)
        offload = self.settings.offload and torch.is_grad_enabled()
        with self._offloader.saving(row.input_ids.numel()) if offload else contextlib.nullcontext():
            return self.weights.scorer(row), row.lengths

    def _fill_cache(self, batches: list[list[Pair]]) -> None:
        self.cache.refresh()
        missing = [batch for batch in batches if batch is not _FILLER and not all(pair in self.cache for pair in batch)]
        if self.weights.lockstep:
            missing += [_FILLER] * (max(collectives.gather(len(missing))) - len(missing))
        if not missing:
            return
        self.model.eval()
        with torch.no_grad(), self.start.restored() if self.start else contextlib.nullcontext():
            scores = [self._score(batch)[0][:2] for batch in missing]
        for batch, found in zip(missing, scores, strict=True):
            self.cache.add(batch, found)

    def _on_all_ranks(
        self, pairs: Sequence[Pair], work: Callable[[list[list[Pair]]], Tensor], size: int = 0
    ) -> list[float]:
        """Give `work` this rank's micro-batches, again and leaner if memory runs out, and add its results up."""
        shares = deal(pairs, collectives.world_size())
        result, failure = None, None
        while result is None and failure is None:
            try:
                with fused_lora_in(self.model):
                    result = work(self._micro_batches(shares))
            except RuntimeError as error:
                if self.weights.lockstep or not memory.is_out_of_memory(error):  # the others are stuck in a collective
                    raise
            if result is None:  # out here, the traceback no longer holds the failed pass's tensors
                failure = self._economise()
        result = torch.zeros(size) if result is None else result
        flag = torch.full((1,), float(failure is not None), device=self.device)
        *sums, failed = collectives.add_up(torch.cat([result.to(self.device), flag]))
        if failed:
            raise PairTooLong(next(filter(None, collectives.gather(failure))))
        return sums

    def _micro_batches(self, shares: list[list[Pair]]) -> list[list[Pair]]:
        cuts = [micro_batches(share, self.settings.token_budget) for share in shares]
        own = cuts[collectives.rank()]
        return own + [_FILLER] * (max(map(len, cuts)) - len(own)) if self.weights.lockstep else own

    def _economise(self) -> str | None:
        """Make the settings leaner, or return why the last micro-batch can never fit."""
        self.weights.discard_gradients()
        gc.collect()
        torch.cuda.empty_cache()
        sizes = [pair.tokens for pair in self._current]
        leaner = self.settings.leaner(sum(sizes), max(sizes))
        if leaner is None:
            return memory.pair_too_long(self.session, max(pair.longest for pair in self._current))
        self.session.reporter.events.note(
            f"{memory.device_name()} ran out of memory on {sum(sizes):,} tokens. It goes on with "
            f"{leaner.change_from(self.settings)}, which gives the same result.",
            "warning",
        )
        self.settings = leaner
        set_recomputation(self.model, leaner.recompute)
        return None
