"""The lock of an output folder."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from filelock import FileLock

import kelpiex as kx
from kelpiex._campaign.output import LOCK, locked
from tests.support.campaigns import add_run


@pytest.mark.parametrize("command", ["reprocess", "archive"])
def test_a_command_that_has_waited_works_on_the_files_that_are_there_by_then(
    cli, raw, out, monkeypatch, command
):
    add_run(raw, "A_S0C", (1, 2))
    out.mkdir()
    other = FileLock(out / LOCK)

    def while_it_waits(text):
        if "Waiting" in text:
            (raw / "metadata.json").unlink()
            add_run(raw, "A_S0C", range(1, 7))
            other.release()

    monkeypatch.setattr(f"kelpiex._cli.commands.{command}.say", while_it_waits)
    with other:
        assert cli(command, raw, "--out", out).exit_code == 0
    hitmap = kx.load(out / "A_S0C.h5")["hitmap"] if command == "reprocess" else kx.hitmap(kx.open_run(out))
    assert hitmap.sizes["file"] == 6


def test_a_plan_is_made_again_if_another_command_came_and_went_meanwhile(out):
    def plan():
        found = [path.name for path in out.glob("*.h5")]
        out.mkdir(exist_ok=True)
        (out / "theirs.h5").touch()
        return found

    with locked(out, plan, print) as planned:
        assert planned == ["theirs.h5"]


def test_a_mistake_shows_without_a_wait(out):
    def plan():
        raise kx.KelpieError("a mistake")

    out.mkdir()
    with ThreadPoolExecutor() as pool, FileLock(out / LOCK):
        assert str(pool.submit(locked(out, plan, print).__enter__).exception(30)) == "a mistake"


@pytest.mark.parametrize("code", ["ENOSYS", "ENOLCK", "EOPNOTSUPP"])
def test_on_a_disk_without_flock_a_killed_command_blocks_no_other(out, monkeypatch, code):
    def flock(*arguments):
        raise OSError(getattr(errno, code), os.strerror(getattr(errno, code)))

    def say(text):
        assert "has no locks" in text
        said.append(text)

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    said = []
    # The first has not let go, as after a kill on another node.
    with locked(out, list, say), locked(out, list, say):
        assert len(said) == 2
