"""Archives, their pieces, restored and converted files and exports are no more open than their source."""

import os
import stat
import sys

import pytest

from kelpiex._tools.archive import archiving
from kelpiex._util.permissions import Access, access_of
from tests import naive
from tests.support.archives import archived

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no POSIX rights")
NAME = "x_ORT.kelpie.h5"


@pytest.fixture
def raw(tmp_path):
    before = os.umask(0o022)
    naive.write_run(tmp_path / "raw" / "run", "x_ORT", (1, 2), 12)
    naive.write_metadata(tmp_path / "raw" / "run", naive.record("x", "ORT", 2, 12))
    yield tmp_path / "raw"
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def outputs(cli, raw):
    """One file of each sort, made from the raw files or from their archive."""
    top = raw.parent
    archive = archived(raw, top / "archive") / "run" / NAME
    for command, source, out in (
        ("restore", top / "archive", "restored"),
        ("convert", raw, "converted"),
        ("convert", top / "archive", "converted again"),
        ("export", raw / "run", "exports/hits.parquet"),
        ("export", archive, "exports/hits.h5"),
    ):
        result = cli(command, source, "--out", top / out)
        assert result.exit_code == 0, result.output
    copies = [top / name / "run" / "x_ORT1.bin" for name in ("restored", "converted", "converted again")]
    return [archive, *copies, top / "exports/hits.parquet", top / "exports/hits.h5"]


@pytest.mark.parametrize(("source", "expected"), [(0o600, 0o600), (0o640, 0o640), (0o666, 0o644)])
def test_files_follow_their_source_and_the_umask(cli, raw, source, expected):
    (raw / "run" / "x_ORT1.bin").chmod(source)
    assert [mode(path) for path in outputs(cli, raw)] == [expected] * 6


def test_open_files_in_a_private_folder_stay_private(cli, raw):
    (raw / "run").chmod(0o700)
    files = outputs(cli, raw)
    assert [(mode(path), mode(path.parent)) for path in files] == [(0o600, 0o700)] * 6
    assert mode(raw.with_name("archive")) == 0o755


def test_pieces_and_the_partial_archive_are_private_before_they_are_written(raw, monkeypatch):
    (raw / "run" / "x_ORT2.bin").chmod(0o600)
    join, seen = archiving.join_pieces, []

    def look_and_join(path, *more):
        assert path.stat().st_size == 0
        seen.extend(mode(each) for each in path.parent.rglob("*"))
        join(path, *more)

    monkeypatch.setattr(archiving, "join_pieces", look_and_join)
    archived(raw, raw.with_name("out"))
    assert sorted(seen) == [0o600] * 4 + [0o700]


def test_a_copy_of_the_archive_that_lost_its_mode_restores_private_files(cli, raw):
    (raw / "run" / "x_ORT1.bin").chmod(0o600)
    (archive := archived(raw, raw.with_name("out")) / "run" / NAME).chmod(0o777)
    cli("restore", archive, "--out", back := raw.with_name("back"))
    assert (mode(back / "x_ORT1.bin"), mode(back / "x_ORT2.bin")) == (0o600, 0o644)


def test_archiving_again_closes_an_archive_and_never_opens_one(raw):
    archive = archived(raw, raw.with_name("out")) / "run" / NAME
    (raw / "run" / "x_ORT1.bin").chmod(0o600)
    archived(raw, raw.with_name("out"))
    assert mode(archive) == 0o600
    (raw / "run" / "x_ORT1.bin").chmod(0o644)
    archived(raw, raw.with_name("out"), "--clock", "10MHz")
    assert mode(archive) == 0o600


@pytest.mark.parametrize("may_change_group", [True, False])
def test_the_rights_of_a_group_go_to_that_group_or_to_none(tmp_path, raw, monkeypatch, may_change_group):
    def refuse(*arguments):
        raise PermissionError

    others = [group for group in os.getgroups() if group != os.getegid()] or [4242] * (os.geteuid() == 0)
    if not others:
        pytest.skip("the user is in one group only")
    os.chown(source := raw / "run" / "x_ORT1.bin", -1, others[0])
    source.chmod(0o640)
    if not may_change_group:
        monkeypatch.setattr(os, "chown", refuse)
    archive = archived(raw, tmp_path / "out") / "run" / NAME
    expected = (0o640, others[0]) if may_change_group else (0o600, os.getegid())
    assert (mode(archive), archive.stat().st_gid) == expected

    (raw / "run" / "x_ORT2.bin").chmod(0o640)
    assert access_of((raw / "run").iterdir(), tmp_path) == Access(0o600)
