"""The formats and formulas spelled out slowly, sharing no code with kelpiex. Arrays are (row, col, frame)."""

import json
import struct

import numpy as np

BLOCK = 8192


def pixels_of(data):
    words = np.frombuffer(data, ">u4").reshape(-1, 64, 8).transpose(1, 2, 0).astype(np.uint32, order="C")
    pixels = np.zeros((32, 32, words.shape[-1]), np.int64)
    for line in range(64):
        for channel in range(8):
            col = 4 * channel + 2 * (line % 2)
            pixels[line // 2, col] = words[line, channel] // 2**14 % 2**14
            pixels[line // 2, col + 1] = words[line, channel] % 2**14
    return pixels


def counts_of(data):
    return pixels_of(data) // 32


def codes_of(data):
    coarse, fine = np.divmod(pixels_of(data), 16)
    return 8 * coarse - fine - 8 * (fine < 4)


def bytes_of(pixels):
    words = np.zeros((pixels.shape[-1], 64, 8), ">u4")
    for line in range(64):
        for channel in range(8):
            col = 4 * channel + 2 * (line % 2)
            words[:, line, channel] = (
                pixels[line // 2, col].astype(np.int64) * 2**14 + pixels[line // 2, col + 1]
            )
    return words.tobytes()


def random_frames(n_frames, occupancy=0.02, *, seed=0, counts=False, max_coarse=168):
    """The bytes of frames with random hits: of one or two photons, or at random times."""
    rng = np.random.default_rng(seed)
    pixels = np.zeros(1024 * n_frames, np.uint16)
    hit = rng.integers(0, pixels.size, rng.binomial(pixels.size, occupancy))
    if counts:
        pixels[hit] = 32 * (1 + (rng.random(len(hit)) < occupancy / 2))
    else:
        pixels[hit] = 16 * rng.integers(2, max_coarse, len(hit)) + rng.integers(0, 8, len(hit))
    return bytes_of(pixels.reshape(32, 32, n_frames))


def with_tail(data):
    """Fills the last block with the replay."""
    n_frames = len(data) // 2048
    start = (n_frames - BLOCK) * 2048
    return data + data[start : start + (-n_frames % BLOCK) * 2048]


def header(*, marker=0xEFFF, version=1, length=13, run_number=7, start_time=1_700_000_000, mode=0):
    return struct.pack(">HHHHIB", marker, version, length, run_number, start_time, mode)


def record(prefix, tag, n_files, nframes, *, start=1, shutter_s=8e-6, **more):
    return {
        "filename_prefix": prefix,
        "tag": tag,
        "start_index": start,
        "n_files_written": n_files,
        "nacq_requested": n_files,
        "status": "completed",
        "nframes": nframes,
        "open_shutter_time_s": shutter_s,
        "firmware_version": "short_exposure",
        **more,
    }


def write_metadata(folder, *records, name="metadata.json", encoding="utf-8"):
    (folder / name).write_text(json.dumps({"schema_version": 1, "runs": records}), encoding=encoding)


def write_run(folder, stem="SPDC_ORT", numbers=(1, 2), n_frames=40, occupancy=0.05, seed=0):
    """Writes files without tails or metadata, and returns the bytes of all frames."""
    folder.mkdir(parents=True, exist_ok=True)
    counts = not stem.upper().endswith("T")
    files = [
        random_frames(n_frames, occupancy, seed=1000 * seed + number, counts=counts) for number in numbers
    ]
    for number, data in zip(numbers, files, strict=True):
        (folder / f"{stem}{number}.bin").write_bytes(data)
    return b"".join(files)


def coincidences(codes, frames, pairs, max_lag, half, *, time=None, width=1, period=None):
    """`frames` names each frame (file, number); NaN is not observed. Gives counts, n_frames and outside."""
    position = {frame: i for i, frame in enumerate(frames)}
    counts = np.zeros((max_lag + 1, len(pairs), 2 * half + 1), np.int64)
    n_frames, outside = np.zeros((2, max_lag + 1, len(pairs)), np.int64)
    for lag in range(max_lag + 1):
        for (file, number), i in position.items():
            j = position.get((file, number + lag))
            for p, (a, b) in enumerate(pairs if j is not None else []):
                code_a, code_b = codes[a][i], codes[b][j]
                if np.isnan(code_a) or np.isnan(code_b):
                    continue
                n_frames[lag, p] += 1
                if code_a <= 0 or code_b <= 0:
                    continue
                delta = time(b, int(code_b)) - time(a, int(code_a)) if time else float(code_b) - float(code_a)
                if period:
                    delta = (delta + period / 2) % period - period / 2
                if np.isnan(delta) or abs(offset := int(np.floor(delta / width + 0.5))) > half:
                    outside[lag, p] += 1
                else:
                    counts[lag, p, half + offset] += 1
    return counts, n_frames, outside
