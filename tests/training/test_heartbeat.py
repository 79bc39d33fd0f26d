"""The thread that watches a rank, beating far faster than it usually does."""

import math
import sys
import threading
import time

import torch

import nbkit
from nbkit.training import heartbeat
from nbkit.training.reporter import Reporter


class Beats(list):
    """Takes the place of a rank's events."""

    write = list.append


def own_heartbeat():
    Reporter.current.close()
    heartbeat._INTERVAL, beats = 0.001, Beats()
    heartbeat.Heartbeat(beats, torch.device("cpu"))
    return beats


def threads_that_free_locals():
    threads = set()

    class Guard:
        def __del__(self):
            threads.add(threading.current_thread().name)

    def descend(depth, guard):
        return descend(depth - 1, Guard()) if depth else time.sleep(0)

    sys.setswitchinterval(1e-6)
    beats = own_heartbeat()
    while len(beats) < 300:
        descend(200, None)
    return set(threads)


def test_it_never_holds_what_the_main_thread_has_let_go():
    assert nbkit.launch(threads_that_free_locals, num_processes=1) == [{"MainThread"}]


def idle_after_waiting_and_after_moving():
    heartbeat._BUSY_SHARE = math.inf  # as on a GPU, where a hang takes CPU time too
    beats = own_heartbeat()

    def idle():
        time.sleep(0.05)
        return bool(beats and beats[-1].idle)

    def still_idle(depth):
        return idle() and (not depth or still_idle(depth - 1))

    return any(idle() for _ in range(400)), still_idle(400)


def test_a_rank_is_idle_while_it_stays_on_one_line():
    assert nbkit.launch(idle_after_waiting_and_after_moving, num_processes=1) == [(True, False)]
