"""DataFrames, and Parquet files, which are read as DataFrames."""

import io
import json
import numbers
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from interp.errors import InterpError, first_line
from interp.io.rows import Cell, Columns, NotText, Row, is_chat, no_header, require_size, require_unpacked_size

_AS_TEXT = "Read it with dtype=str and keep_default_na=False"


def read_parquet(raw: bytes, path: Path) -> pd.DataFrame:
    """Unpack the bytes of a Parquet file, once its metadata shows that it is within the limits."""
    from pyarrow import ArrowException, parquet

    try:
        file = parquet.ParquetFile(io.BytesIO(raw))
        metadata = file.metadata
        require_size(path, metadata.num_rows, metadata.num_columns)
        row_groups = map(metadata.row_group, range(metadata.num_row_groups))
        require_unpacked_size(path, sum(group.total_byte_size for group in row_groups))
        return pd.DataFrame(file.read().to_pylist(), dtype=object)
    except (ArrowException, OSError) as error:
        raise InterpError(f"{path} is not a readable Parquet file ({first_line(error)}). Copy it again.") from None


def frame_rows(frame: pd.DataFrame, columns: Columns, source: str) -> Iterator[Row]:
    """Yield each row of a DataFrame that has any value. `source` names the DataFrame in messages."""
    require_size(source, *frame.shape)
    if not columns.is_header(frame.columns):
        raise no_header(source, [list(frame.columns)], columns)
    headings = [str(heading) for heading in frame.columns]
    is_missing = frame.isna().to_numpy()  # [row, column]
    for (label, *values), missing_in_row in zip(frame.itertuples(name=None), is_missing, strict=True):
        if not missing_in_row.all():
            cells = map(_cell, values, missing_in_row)
            yield f"row {label}", list(zip(headings, cells, strict=True))


def _cell(value: object, is_missing: bool) -> Cell:
    if is_missing:
        return NotText("", f"is missing. pandas reads NA and null that way. {_AS_TEXT}")
    if _keeps_its_spelling(value):
        return str(value)
    if isinstance(value, dict):
        return {key: _cell(field, field is None) for key, field in value.items()}
    elements = value.tolist() if hasattr(value, "tolist") else value
    if is_chat(elements):
        return json.dumps(elements, default=str)
    if isinstance(elements, list | tuple | range) and all(map(_keeps_its_spelling, elements)):
        return tuple(map(str, elements))
    return NotText(str(value), f"is the {type(value).__name__} {str(value)[:40]}, so its spelling is lost. {_AS_TEXT}")


def _keeps_its_spelling(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, numbers.Integral) and not isinstance(value, bool))
