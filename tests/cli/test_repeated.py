import pytest

from tests import naive


@pytest.mark.parametrize(
    ("flags", "accepted"),
    [
        ("--shutter 1us --shutter 2us", False),
        ("--prefix=SPDC --nframes 40 --prefix other", False),
        ("--header --no-header", False),
        ("--nframes 40 --nframes 40 --json --json", True),
        ("--clock 10MHz --clock 10MHz", True),
    ],
)
def test_a_flag_given_twice_must_say_the_same(tmp_path, cli, flags, accepted):
    naive.write_run(tmp_path)
    result = cli("check", tmp_path, *flags.split())
    assert (result.exit_code != 2) == accepted
    assert ("is given different values" not in result.stderr) == accepted


def test_every_command_is_guarded(tmp_path, cli):
    for command in ("reprocess", "convert"):
        assert (
            "Give it once" in cli(command, tmp_path, "--out", tmp_path / "a", "--out", tmp_path / "b").stderr
        )
