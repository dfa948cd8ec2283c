"""Writes the table of hits as Parquet."""

from pathlib import Path

from kelpiex._events.stream import Stream
from kelpiex._schema.described import as_json


def write_parquet(path: Path, stream: Stream, *, compress: bool) -> int:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.table(stream.table.columns(())).schema.with_metadata({"kelpiex": as_json(stream.about())})
    n_rows = 0
    with (
        open(path, "xb") as file,
        pq.ParquetWriter(file, schema, compression="zstd" if compress else "none") as writer,
    ):
        for columns in stream.batches:
            batch = pa.table(columns, schema)
            writer.write_table(batch, row_group_size=len(batch))
            n_rows += len(batch)
    return n_rows
