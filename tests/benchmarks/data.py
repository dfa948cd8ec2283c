"""The simulated runs that the benchmarks read."""

import shutil

import kelpiex as kx

NFRAMES = 10_000
SHUTTER_S = 8e-6
CLOCK_PERIOD_S = 100e-9
GROUP_A = [(row, col) for row in range(7, 11) for col in range(7, 11)]
GROUP_B = [(row, col) for row in range(20, 24) for col in range(20, 24)]
_DISTINCT_FILES = 4


def make_run(folder, program, light, n_files, n_distinct=_DISTINCT_FILES, **scene):
    """Separate copies, not links, so that the files are in the page cache but not in the processor's."""
    if not folder.exists():
        kx.simulate(
            folder,
            program=program,
            n_files=n_distinct,
            light=light,
            median_dcr=0,
            metadata=False,
            **scene,
        )
    for number in range(_DISTINCT_FILES + 1, n_files + 1):
        if not (path := folder / f"SIM_{program}{number}.bin").exists():
            shutil.copy(folder / f"SIM_{program}{(number - 1) % _DISTINCT_FILES + 1}.bin", path)
    return folder


def link_run(folder, source, n_files):
    """A long run of links to the files of another."""
    folder.mkdir(exist_ok=True)
    targets = files_of(source)[:_DISTINCT_FILES]
    for number in range(1, n_files + 1):
        if not (path := folder / f"SIM_ORT{number}.bin").exists():
            path.symlink_to(targets[number % len(targets)])
    return folder


def files_of(folder):
    return sorted((str(path) for path in folder.glob("*.bin")), key=lambda path: (len(path), path))


def open_run(source, **options):
    """With the settings that dapkel must be told too."""
    options = {"nframes": NFRAMES, "shutter_s": SHUTTER_S, "clock_period_s": CLOCK_PERIOD_S} | options
    return kx.open_run(source, **options)
