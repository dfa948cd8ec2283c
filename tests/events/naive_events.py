import numpy as np
import pandas as pd

N_FRAMES = 300  # in each file


def naive_events(values, name="code", *, rows=range(32), cols=range(32), frames=None, times=None):
    """`frames` count through the run. Files are numbered in the order in which they appear there."""
    frames = range(values.shape[-1]) if frames is None else frames
    files = list(dict.fromkeys(frame // N_FRAMES for frame in frames))
    row, col, frame = np.nonzero(values > 0)
    table = pd.DataFrame({"frame": frame, "row": row, "col": col, name: values[row, col, frame]})
    table = table[table.row.isin(list(rows)) & table.col.isin(list(cols)) & table.frame.isin(list(frames))]
    table.insert(0, "file", [files.index(each // N_FRAMES) for each in table.frame])
    table = table.assign(frame=table.frame % N_FRAMES).astype("int32")
    if name == "code":
        table["time_ps"] = (
            74.9 * (table.code - 0.5) if times is None else times[table.row, table.col, table.code]
        )
    return table.sort_values(["file", "frame", "row", "col"], ignore_index=True)
