"""An error that a worker raises on purpose reaches the user as itself."""

import pytest

import nbkit
from nbkit.errors import PairTooLong, field_error
from nbkit.jobs import diagnosis
from nbkit.jobs.job import Job
from nbkit.store.event_log import EventWriter
from nbkit.store.events import End
from nbkit.store.folder import RunFolder
from nbkit.training.reporter import report_error


def through_the_folder(error, path):
    """The way from a rank over the supervisor to the kernel, without the processes."""
    (folder := RunFolder(path)).create("launch")
    job = Job(folder)
    report_error(EventWriter(folder, "rank-1", 1, rank=1), error)
    failure = diagnosis.explain(diagnosis.first_fault(job.progress.update()), 1, job.progress, folder)
    EventWriter(folder, "supervisor", 1).write(End("failed", failure))
    return Job(folder).error()


@pytest.mark.parametrize(
    "error",
    [nbkit.NbkitError("a"), nbkit.DataError("b"), nbkit.RunError("c"), PairTooLong("d"), field_error("beta", "is e")],
    ids=lambda error: type(error).__name__,
)
def test_it_keeps_its_class_its_words_and_its_fields(error, tmp_path):
    arrived = through_the_folder(error, tmp_path)
    assert type(arrived) is type(error)
    assert str(arrived).partition("\n\nLog: ")[0] == str(error)
    assert getattr(arrived, "fields", None) == getattr(error, "fields", None)
    assert getattr(arrived, "rank", 1) == 1


def test_a_users_own_subclass_arrives_from_a_real_rank():
    class Refused(nbkit.DataError):
        def __init__(self, row, why):
            super().__init__(f"Row {row} {why}.")

    def work():
        raise Refused(3, "is rude")

    with pytest.raises(Refused, match=r"^Row 3 is rude\.$"):
        nbkit.launch(work, num_processes=1)
