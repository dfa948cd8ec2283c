"""Workers do short runs whole, and only the command gives a result its name. All in this process."""

import _thread
import os
import pickle
import signal
import sys
import threading
import warnings
from pathlib import Path

import dask
import pytest
import xarray as xr
from distributed import Client, SchedulerPlugin

import kelpiex as kx
from kelpiex._camera.settings import Options
from kelpiex._campaign import remote, reprocess, work
from kelpiex._campaign.plan import plan
from kelpiex._campaign.recipes.choices import Choices, Recipe
from kelpiex._tiles.raw import RawReader
from tests.support.campaigns import add_long_run, add_run, assert_same_results, results_in, wait_until


class Submitted(SchedulerPlugin):
    name = "submitted"

    def __init__(self):
        self.kinds = []

    def update_graph(self, scheduler, *, keys, **details):
        self.kinds.append(dask.utils.key_split(next(iter(keys))).partition("-")[0])


@pytest.fixture
def client():
    if sys.platform == "win32":
        pytest.skip("under Wine, Dask never finishes setting its clock")
    local = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=1, threads_per_worker=1, **local) as running:
        running.cluster.scheduler.add_plugin(Submitted())
        yield running


def submitted(client):
    return sorted(client.cluster.scheduler.plugins["submitted"].kinds)


@pytest.fixture
def raw(tmp_path):
    add_run(tmp_path / "raw", "A_S0C")
    return tmp_path / "raw"


def test_a_running_client_gets_one_task_for_a_short_run_and_a_long_run_is_split(
    request, raw, tmp_path, monkeypatch
):
    add_run(raw, "B_S0C", (1, 2, 3))
    kx.reprocess(raw, out=tmp_path / "threads")
    client = request.getfixturevalue("client")
    monkeypatch.setattr(reprocess, "ALWAYS_SHORT_FRAMES", 100)
    kx.reprocess(raw, out=tmp_path / "client")
    assert (submitted(client), client.status) == (["run", "total"], "running")
    assert_same_results(tmp_path / "client", tmp_path / "threads")
    assert list(tmp_path.rglob("*.partial")) == []


def test_a_users_function_may_compute_on_the_only_thread_of_its_worker(client, raw, tmp_path):
    @kx.measurement
    def eager(ds):
        return xr.Dataset({"hits": int(kx.hitmap(ds).hits.sum())})

    runs = kx.reprocess(raw, out=tmp_path / "out", analyses=[eager])
    assert (runs.eager_hits.item(), submitted(client)) == (runs.hits.item(), ["run"])


@pytest.mark.slow
def test_a_run_that_others_take_is_read_once(client, tmp_path, monkeypatch):
    names, opened = [], RawReader.opened
    monkeypatch.setattr(RawReader, "opened", lambda self, file: names.append(file.path) or opened(self, file))
    for stem in ("DARK_ORT", "LIT1_ORT", "LIT2_ORT", "LIT3_ORT"):
        add_run(tmp_path / "raw", stem)
    lit = {"match": "LIT*", "a": [(1, 1)], "b": [(9, 9)], "options": {"pair_statistics": {"dark": "DARK*"}}}
    runs = kx.reprocess(tmp_path / "raw", out=tmp_path / "out", recipe={"runs": [lit]}, clock="10MHz")
    assert runs.analyses.str.contains("pair_statistics").tolist() == [False, True, True, True]
    assert (len(names), len(set(names)), submitted(client)) == (4, 4, ["run"] * 4)


@pytest.mark.parametrize("obstacle", ["folder", "memory"])
def test_the_command_finishes_a_run_that_a_worker_cannot(client, raw, tmp_path, monkeypatch, obstacle):
    if obstacle == "memory":
        monkeypatch.setattr(remote, "MEMORY_BUDGET", 1)
    else:
        task = remote.Session.task
        unseen = tmp_path / "not mounted"
        monkeypatch.setattr(remote.Session, "task", lambda self, job: task(self._replace(file=unseen), job))
    assert kx.reprocess(raw, out=tmp_path / "out").status.tolist() == ["done"]
    assert submitted(client) == ["run", "total"]


def test_a_task_that_runs_twice_or_outlives_its_command_publishes_nothing(raw, tmp_path, monkeypatch):
    out, (job,) = tmp_path / "out", plan(raw, Recipe(), Choices(), Options())
    with remote.session(out, job.inputs) as session:
        task = pickle.loads(pickle.dumps(session.task(job)))
        first, second = task().partial, task().partial
        assert first != second
        # The next command removes the session's file while this worker is writing.
        write = work.write_partial
        monkeypatch.setattr(work, "write_partial", lambda *given: session.file.unlink() or write(*given))
        assert task() is None
    assert task() is None
    assert (results_in(out), set(out.rglob("*.partial"))) == ([], {first, second})


def test_a_worker_does_not_unpickle_a_file_that_was_changed(raw, tmp_path):
    (job,) = plan(raw, Recipe(), Choices(), Options())
    with remote.session(tmp_path / "out", job.inputs) as session:
        session.file.write_bytes(pickle.dumps("other inputs"))
        assert session.task(job)() is None


def global_state():
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
    scheduler = dask.config.get("scheduler", None)
    return handlers, scheduler, dict(os.environ), list(sys.path), sys.unraisablehook, Path.cwd()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs sparse files")
@pytest.mark.parametrize("where", ["threads", "client", "processes"])
def test_an_interrupted_call_stops_its_work_and_leaves_the_session_as_it_was(request, raw, tmp_path, where):
    client = request.getfixturevalue("client") if where == "client" else None
    out = tmp_path / "out"
    add_long_run(raw / "b", "ENDLESS_S0C", 1000, 2**20)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    before, filters, threads = global_state(), list(warnings.filters), set(threading.enumerate())

    def interrupt():
        wait_until((out / "catalog.h5").exists)
        _thread.interrupt_main()

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        kx.reprocess(raw, out=out, workers=1 if where == "processes" else None)
    assert global_state() == before
    assert [each for each in warnings.filters if each[2] is kx.KelpieWarning] == [
        each for each in filters if each[2] is kx.KelpieWarning
    ]
    wait_until(lambda: not any("kelpiex" in each.name for each in set(threading.enumerate()) - threads), 60)
    if client:
        wait_until(lambda: not client.cluster.scheduler.tasks, 60)
        assert client.submit(abs, -1).result() == 1
    assert results_in(out) == kx.load_catalog(out).result.tolist() == ["A_S0C.h5"]
    assert list(out.rglob("*.partial")) == []
