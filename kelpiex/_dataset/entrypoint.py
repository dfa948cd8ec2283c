"""Implements `xr.open_dataset(engine="kelpie")`. Every xarray user imports this module, so it stays light."""

import os
from collections.abc import Iterable
from typing import Any

import xarray as xr
from xarray.backends import BackendEntrypoint

from kelpiex._util.errors import KelpieError

_DECODERS = (
    "mask_and_scale",
    "decode_times",
    "decode_timedelta",
    "decode_coords",
    "concat_characters",
    "use_cftime",
)


class KelpieBackend(BackendEntrypoint):
    """Opens a raw file, or the run in a folder, with the options of `kelpiex.open_run`."""

    description = "Raw .bin files of the Kelpie SPAD camera"
    supports_groups = True

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        program: str | None = None,
        prefix: str | None = None,
        read_as: str | None = None,
        nframes: int | None = None,
        shutter_s: float | None = None,
        frame_period_s: float | None = None,
        clock_period_s: float | None = None,
        time_reversed: bool = False,
        header: bool | None = None,
        raw_fields: bool = False,
        errors: str = "raise",
        salvage: bool = False,
        growing: bool = False,
        # xarray passes its decoder keywords to every engine. Raw frames have nothing for them to decode.
        mask_and_scale: Any = None,
        decode_times: Any = None,
        decode_timedelta: Any = None,
        decode_coords: Any = None,
        concat_characters: Any = None,
        use_cftime: Any = None,
    ) -> xr.Dataset:
        from kelpiex._camera.settings import Options
        from kelpiex._dataset.dataset import open_source

        _require_path(filename_or_obj)
        options = Options.of(
            program=program,
            prefix=prefix,
            read_as=read_as,
            nframes=nframes,
            shutter_s=shutter_s,
            frame_period_s=frame_period_s,
            clock_period_s=clock_period_s,
            time_reversed=time_reversed,
            header=header,
            errors=errors,
            salvage=salvage,
            growing=growing,
        )
        return _dataset(open_source(filename_or_obj, options), drop_variables, raw_fields)

    def open_groups_as_dict(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        raw_fields: bool = False,
        **keywords: Any,
    ) -> dict[str, xr.Dataset]:
        """Returns a group for each run in a folder and below it. The keywords are those of `open_dataset`."""
        from kelpiex._camera.settings import Options
        from kelpiex._dataset.dataset import listings_by_node, open_listing

        _require_path(filename_or_obj)
        options = Options.of(**{key: value for key, value in keywords.items() if key not in _DECODERS})
        return {
            node: _dataset(open_listing(listing, options), drop_variables, raw_fields)
            for node, listing in listings_by_node(filename_or_obj, options).items()
        }

    def open_datatree(self, filename_or_obj: Any, **keywords: Any) -> xr.DataTree:
        return xr.DataTree.from_dict(self.open_groups_as_dict(filename_or_obj, **keywords))

    def guess_can_open(self, filename_or_obj: Any) -> bool:
        """Accepts a file with a valid header, or with a program in its name and whole frames."""
        try:
            path = os.fsdecode(filename_or_obj)
            if not path.lower().endswith(".bin") or not os.path.isfile(path):
                return False
            from kelpiex._camera import frame, header, names

            size = os.path.getsize(path)
            with open(path, "rb") as stream:
                if header.parse_header(path, stream.read(header.WRITTEN_LENGTH), size, expected=None):
                    return True
        except (TypeError, ValueError, OSError, KelpieError):
            return False
        tagged = names.parse_name(os.path.basename(path)).program is not None
        return tagged and size > 0 and size % frame.FRAME_BYTES == 0


def _require_path(source: Any) -> None:
    """Refuses a source that is no existing path.

    Older versions of xarray ask for the path's time of change, which a glob does not have.
    """
    if not isinstance(source, str | os.PathLike) or not os.path.exists(os.path.expanduser(source)):
        raise KelpieError(
            f"{source} is not an existing file or folder. Check the path; "
            "for a glob or a list, use kx.open_run."
        )


def _dataset(run: Any, drop_variables: str | Iterable[str] | None, raw_fields: bool) -> xr.Dataset:
    from kelpiex._compat.xarray_internals import lazily_indexed
    from kelpiex._dataset.dataset import build_dataset

    ds = build_dataset(run, lazily_indexed, raw_fields=raw_fields).drop_vars(
        drop_variables or [], errors="ignore"
    )
    ds.set_close(_nothing_is_held_open)
    return ds


def _nothing_is_held_open() -> None:
    """Does nothing, since each read opens and closes its own file."""
