"""Killing a run's processes at random moments, and checking that nothing is lost or left behind."""

import contextlib
import subprocess
import sys
import time

import psutil

import nbkit
from nbkit.jobs.job import Job
from nbkit.store.folder import RunFolder
from tests.kernel import alive, wait_for
from tests.ranks import assert_same_weights

VICTIMS = ("rank", "supervisor", "kernel")
MOMENTS = ("starting", "training", "saving")
SETUPS = {"packed": {"engine": "packed"}, "trl": {"engine": "trl"}, "fsdp": {"strategy": "fsdp"}}


def config_for(setup, model, data, steps):
    shared = {"method": "dpo", "num_processes": 2, "batch_size": 4, "lora_dropout": 0.1, "eval_fraction": 1 / 6}
    return nbkit.Config(model=model, data=data, max_steps=steps, save_steps=1, **shared, **SETUPS[setup])


class Ordeal:
    """One run, started from a process that stands for the kernel, and started again after each kill."""

    def __init__(self, config, folder, generator):
        self.folder, self.generator = RunFolder(folder), generator
        self.file = folder.with_suffix(".yaml")
        config.replace(output_dir=folder).save(self.file)
        self.kernel = None

    def kill(self, victim, moment):
        """Return the phase and step at which it struck, or None if the run finished first."""
        job = self._running_job()
        first = job.progress.step

        def ready():
            if job.poll() != "running":
                return True
            if moment == "starting":
                return victim != "rank" or len(job.progress.ranks) == 2
            return job.progress.phase == moment and job.progress.step >= first + ahead

        ahead = self.generator.randint(1, 3)
        wait_for(ready, interval=0.002)
        time.sleep(self.generator.uniform(0, {"starting": 3, "training": 0.1, "saving": 0.01}[moment]))
        supervisor = job.progress.supervisor.find()
        if job.poll() != "running" or job.progress.phase == "done" or not supervisor:
            return None
        processes = [supervisor, *supervisor.children(recursive=True)]
        struck = job.progress.phase, job.progress.step
        if victim == "kernel":
            self.kernel.kill()
            self.kernel.wait()
            wait_for(lambda: job.poll() != "running" or job.progress.step > struck[1])
            assert job.poll() in ("running", "finished"), "the run ended with its kernel"
            return struck
        with contextlib.suppress(psutil.NoSuchProcess):
            (supervisor if victim == "supervisor" else psutil.Process(self._a_rank(job))).kill()
        assert job.wait() in ("failed", "finished")
        wait_for(lambda: not alive(processes))
        self.kernel.wait()
        return struck

    def finish_like(self, uninterrupted):
        run = nbkit.train(self.file, wait=False).wait()
        self.kernel.wait()
        assert run.status == "finished"
        assert run.metrics["step"].tolist() == uninterrupted.metrics["step"].tolist()
        assert_same_weights(run, uninterrupted)
        assert not alive(filter(None, (rank.process.find() for rank in self._job().progress.ranks.values())))

    def _a_rank(self, job):
        return job.progress.ranks[self.generator.randrange(2)].process.pid

    def _job(self):
        job = Job(self.folder)
        job.poll()
        return job

    def _running_job(self):
        if not (self.folder.exists() and self._job().poll() == "running"):
            command = [sys.executable, "-m", "nbkit", "train", self.file]
            self.kernel = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        wait_for(lambda: self.kernel.poll() is not None or (self.folder.exists() and self._job().poll() == "running"))
        return self._job()
