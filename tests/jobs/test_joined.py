"""`nbkit train` under another launcher. Every "machine" is a process on this one, and they meet on loopback."""

import os
import socket
import subprocess
import sys

import psutil
import pytest

import nbkit
from nbkit.jobs.outside_launchers import Placement, placement
from tests import faults
from tests.ranks import assert_same_weights, notes

TRAIN = [sys.executable, "-m", "nbkit", "train"]
SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "1", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "2"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, None),
        ({"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, None),  # a batch script
        (SRUN | {"SLURM_STEP_NUM_TASKS": "1"}, None),
        (
            SRUN | {"SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_STEP_NODELIST": "r[2-3]n[08,11-12],login1"},
            Placement(3, 4, 1, 2, "r2n08", 20113),
        ),
        (
            SRUN | Placement(5, 8, 1, 4, "first", 29500).environment(),  # srun started torchrun
            Placement(5, 8, 1, 4, "first", 29500),
        ),
    ],
)
def test_the_launcher_is_recognised(environment, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", environment)
    assert placement() == expected


@pytest.fixture(scope="module")
def config_file(tiny_model, pairs_file, tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "config.yaml"
    shared = {"method": "dpo", "batch_size": 4, "learning_rate": 1e-3, "save_steps": 1, "eval_fraction": 0.05}
    nbkit.Config(model=tiny_model, data=pairs_file, strategy="fsdp", **shared).save(path)
    return str(path)


@pytest.fixture(scope="module")
def one_machine(config_file, tmp_path_factory):
    return nbkit.train(config_file, num_processes=2, output_dir=tmp_path_factory.mktemp("one"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def together(*commands):
    """Run each (command, environment) at once, and return the exit codes and what each printed."""
    shared = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen(command, env=shared | own, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        for command, own in commands
    ]
    try:
        outputs = [process.communicate(timeout=500)[0] for process in processes]
    finally:
        for process in processes:
            process.terminate()
    print(*outputs, sep="\n")
    return [process.returncode for process in processes], outputs


def two_nodes(*arguments):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return together(*(([*torchrun, f"--node-rank={node}", *TRAIN[1:], *arguments], {}) for node in (0, 1)))


def two_tasks(*arguments):
    step = SRUN | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "MASTER_PORT": free_port()}
    return together(*(([*TRAIN, *arguments], step | {"SLURM_PROCID": task, "SLURM_LOCALID": task}) for task in "01"))


@pytest.mark.full
def test_two_torchrun_nodes_match_one(config_file, one_machine, tmp_path):
    codes, outputs = two_nodes(config_file, "--output-dir", tmp_path)
    assert codes == [0, 0]
    assert ["Finished 6 steps" in output for output in outputs] == [True, False]
    run = nbkit.Run(tmp_path)
    assert run.status == "finished"
    assert len(run.pids) == 2
    assert run.metrics["loss"].tolist() == pytest.approx(one_machine.metrics["loss"].tolist(), abs=1e-6)
    assert_same_weights(run, one_machine, 1e-6)


@pytest.mark.full
def test_slurm_tasks_restart_after_running_out_of_memory_and_resume_after_a_kill(
    config_file, one_machine, tmp_path, monkeypatch
):
    code = """
        import json
        fault = {1: faults.out_of_memory, 2: lambda: os.kill(os.getpid(), signal.SIGKILL)}
        fault = fault.get(json.loads(sys.argv[1])["attempt"], lambda: None)
        during_training(lambda number, _: fault() if number == 3 else None, rank=1)
    """
    faults.inject(monkeypatch, tmp_path / "site", code)
    arguments = config_file, "--output-dir", tmp_path / "run"
    codes, outputs = two_tasks(*arguments)
    assert codes == [1, 1]
    assert "Rank 1 was killed (SIGKILL)" in outputs[0]
    run = nbkit.Run(tmp_path / "run")
    assert run.status == "failed"
    assert len(run.pids) == 2
    assert not any(map(psutil.pid_exists, run.pids))

    assert two_tasks(*arguments)[0] == [0, 0]
    assert "Rank 1 ran out of memory" in notes(run)
    assert notes(run).count("Resuming after step") == 2
    assert run.metrics["step"].tolist() == [1, 2, 3, 4, 5, 6]
    assert_same_weights(run, one_machine)

    codes, outputs = two_tasks(*arguments)
    assert codes == [0, 0]
    assert "already finished" in outputs[0]


@pytest.mark.full
def test_accelerate_launch_runs_the_trl_engine(config_file, tmp_path):
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    launch += ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}", *TRAIN[1:], config_file]
    launch += ["--strategy=ddp", "--engine=trl", "--max-steps=2", "--output-dir", tmp_path]
    assert together((launch, {}))[0] == [0]
    assert nbkit.Run(tmp_path).status == "finished"
    assert "on 2 CPU ranks: trl engine" in notes(tmp_path)


@pytest.mark.full
def test_a_refusal_ends_every_process(config_file, tmp_path):
    codes, outputs = two_tasks(config_file, "--num-processes=4", "--output-dir", tmp_path)
    assert codes == [1, 1]
    assert "`num_processes` is 4, but the launcher started 2" in outputs[0]
    assert "Rank 0's output says why" in outputs[1]
