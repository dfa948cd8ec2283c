"""A campaign says each thing once."""

import pytest

import kelpiex as kx
from kelpiex._campaign.outcomes import Messages
from tests import naive


def test_warnings_that_differ_only_in_numbers_are_printed_once():
    messages = Messages((said := []).append)
    messages.tell("a.h5", "High in 65 pixels: (1, 15), (2, 3), and 63 more. Shorten it.")
    messages.tell("b.h5", "High in 1 pixels: (4, 4). Shorten it.")
    messages.tell("b.h5", "Another thing.")
    messages.tell("b.h5", "Another thing.")
    for number in (1, 2, 2):
        messages.tell(f"c{len(said)}.h5", f"File {number} is empty.", is_error=True)
    messages.close()
    assert [line.partition(". ")[0] for line in said] == [
        "Warning: a: High in 65 pixels: (1, 15), (2, 3), and 63 more",
        "Warning: b: Another thing.",
        "Error: c2: File 1 is empty.",
        "Error: c3: File 2 is empty.",
        "Warning: b: warnings like those of a",
        "Error: c4: the same error as c3",
    ]


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_a_scan_prints_a_warning_once_and_the_catalogue_has_it_for_each_run(cli, raw, out, flags):
    for name in "abc":
        naive.write_run(raw, f"{name}_S0C", (1,), 40)
    done = cli("reprocess", raw, "--out", out, "--nframes", 40, *flags)
    assert done.stderr.count("Skipped dcr") == 1
    assert "warnings like those of" in done.stderr
    assert flags or kx.load_catalog(out).notes.str.contains("Skipped dcr").all()
