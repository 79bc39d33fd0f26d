"""Faults at random moments of a run, and the checks that nothing is lost or left behind."""

import contextlib
import multiprocessing
import os
import time

import psutil

import nbkit
from nbkit.jobs.job import Job
from nbkit.store import checkpoints
from nbkit.store.event_log import EventReader
from nbkit.store.events import Start
from nbkit.store.folder import RunFolder
from nbkit.system.links import entries_under
from tests.kernel import alive, wait_for
from tests.ranks import assert_same_weights, notes

FAULTS = ("killed rank", "killed supervisor", "killed kernel", "full disk", "second caller", "damaged file")
MOMENTS = ("starting", "training", "saving")
SETUPS = {"packed": {"engine": "packed"}, "trl": {"engine": "trl"}, "fsdp": {"strategy": "fsdp"}}
DAMAGE = {
    "cut short": lambda file: os.truncate(file, file.stat().st_size // 2),
    "overwritten": lambda file: file.write_bytes(b"\x80" * file.stat().st_size),
    "deleted": lambda file: file.unlink(),
}
_OWN_FILES = ("notes.txt", "data/mine.csv", "adapter/README.md", "checkpoints/step-best/mine.txt")


def config_for(setup, model, data, steps):
    shared = {"method": "dpo", "num_processes": 2, "batch_size": 4, "lora_dropout": 0.1, "eval_fraction": 1 / 6}
    return nbkit.Config(model=model, data=data, max_steps=steps, save_steps=1, **shared, **SETUPS[setup])


def in_a_kernel(function, *args):
    """A process of its own. It is forked, so that its launches start as this one's do."""

    def quietly():
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):  # noqa: PTH123
            function(*args)

    kernel = multiprocessing.get_context("fork").Process(target=quietly)
    kernel.start()
    return kernel


def starts(folder):
    return sum(isinstance(event, Start) for event in EventReader(RunFolder(folder)).read())


class Ordeal:
    """One run, started again after each fault. A "full disk" fills the one that `folder` is on, so bring your own."""

    def __init__(self, config, folder, generator):
        self.folder, self.generator = RunFolder(folder), generator
        self.config = config.replace(output_dir=folder)
        self.kernel, self.own_files, self.processes = None, [], []
        self.saved_steps = []  # of the newest checkpoint, after each kill that left one to resume from

    def suffer(self, fault, moment):
        """Return the phase and step at which it struck, or None if the run finished first."""
        job = self._running_job()
        first, ahead = job.progress.step, self.generator.randint(1, 3)

        def ready():
            if job.poll() != "running":
                return True
            if moment == "starting":
                return fault != "killed rank" or len(job.progress.ranks) == 2
            return job.progress.phase == moment and job.progress.step >= first + ahead

        wait_for(ready, interval=0.005)
        time.sleep(self.generator.uniform(0, {"starting": 1, "training": 0.1, "saving": 0.01}[moment]))
        supervisor = job.progress.supervisor.find()
        if job.poll() != "running" or job.progress.phase == "done" or not supervisor:
            assert job.wait() == "finished", job.error()
            return None
        self._add_own_files(job)
        processes = [supervisor, *supervisor.children(recursive=True)]
        self.processes += processes
        struck = job.progress.phase, job.progress.step
        if fault == "killed kernel":
            self.kernel.kill()
            wait_for(lambda: job.poll() != "running" or job.progress.step > struck[1])
            assert job.poll() in ("running", "finished"), "the run ended with its kernel"
        elif fault == "second caller":
            self._call_twice_more()
        else:
            if (fault, moment) == ("damaged file", "starting"):  # perhaps the checkpoint that was to be resumed
                self.saved_steps.clear()
            self._end(fault, job, processes)
        return struck

    def finish_like(self, uninterrupted):
        run = nbkit.train(self.config, wait=False).wait()
        if self.kernel:
            self.kernel.join()
        assert run.status == "finished"
        for step in self.saved_steps:  # starting afresh would give the same weights
            assert f"Resuming after step {step} " in notes(run)
        assert run.metrics["step"].tolist() == uninterrupted.metrics["step"].tolist()
        assert_same_weights(run, uninterrupted)
        ranks = self._job().progress.ranks.values()
        assert all(file.read_text() == "mine" for file in self.own_files)
        assert not alive([*self.processes, *filter(None, (rank.process.find() for rank in ranks))])

    def _end(self, fault, job, processes):
        if fault == "full disk":
            self._fill_disk(job)
        else:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank = fault == "killed rank" and job.progress.ranks[self.generator.randrange(2)].process.pid
                (psutil.Process(rank) if rank else processes[0]).kill()
        assert job.wait() in ("failed", "finished")
        wait_for(lambda: not alive(processes))
        self.kernel.join()
        if fault == "damaged file" and job.poll() == "failed":
            self._damage_a_file()
        elif job.poll() == "failed" and fault != "full disk" and (saved := checkpoints.saved(self.folder)):
            self.saved_steps += [int(path.name[5:]) for path in saved if path.name[5:].isdigit()][-1:]

    def _fill_disk(self, job):
        filler = self.folder.path.with_name("filler")
        while job.poll() == "running":  # again and again, since the run makes room where it can
            with contextlib.suppress(OSError), filler.open("ab", buffering=0) as file:
                while True:
                    file.write(bytes(2**20))
            job.wait(0.5)
        error = job.error()
        filler.unlink()
        assert error is None or "full" in str(error), error

    def _call_twice_more(self):
        before = starts(self.folder.path)
        callers = [in_a_kernel(lambda: nbkit.train(self.config, wait=False)) for _ in range(2)]
        for caller in callers:
            caller.join()
        assert [caller.exitcode for caller in callers] == [0, 0]
        assert starts(self.folder.path) == before

    def _damage_a_file(self):
        """The run must go on by itself, or name the file and go on once that is put back."""
        history = self.folder.events / "rank-0.jsonl"  # the only copy of the metrics
        file = self.generator.choice(
            [f for f in entries_under(self.folder.path) if f not in (history, *self.own_files)]
        )
        content = file.read_bytes()
        DAMAGE[self.generator.choice(list(DAMAGE))](file)
        try:
            nbkit.train(self.config, wait=False)
        except nbkit.NbkitError as error:
            assert str(file) in str(error), error
            file.write_bytes(content)
        self.kernel = None

    def _add_own_files(self, job):
        if not self.own_files and job.progress.step:
            self.own_files = [self.folder.path / name for name in _OWN_FILES]
            for file in self.own_files:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text("mine")

    def _job(self):
        job = Job(self.folder)
        job.poll()
        return job

    def _running_job(self):
        if not (self.kernel and self.kernel.is_alive()):
            if self.folder.exists() and self._job().poll() == "running":
                # A kernel that arrived after the next fault would resume the run before that could be checked.
                attached = multiprocessing.get_context("fork").Event()
                self.kernel = in_a_kernel(self._attach, attached)
                wait_for(lambda: attached.is_set() or not self.kernel.is_alive(), interval=0.005)
            else:
                self.kernel = in_a_kernel(self._train)
        wait_for(lambda: not self.kernel.is_alive() or (self.folder.exists() and self._job().poll() == "running"))
        return self._job()

    def _train(self):
        with contextlib.suppress(nbkit.NbkitError):  # the checks read it from the folder
            nbkit.train(self.config)

    def _attach(self, attached):
        with contextlib.suppress(nbkit.NbkitError):
            run = nbkit.train(self.config, wait=False)
            attached.set()
            run.wait()
