"""From a Parquet file to rows."""

import json
from collections.abc import Iterator
from typing import Any

from calinet_peft.errors import CaliNetError, install_hint
from calinet_peft.facts.readers.rows import Row, check_count
from calinet_peft.facts.readers.text import File, check_size

_BATCH_ROWS = 1024


def is_parquet(file: File) -> bool:
    return file.data.startswith(b"PAR1")


def read_parquet(file: File) -> Iterator[Row]:
    """Yield each row. A ClassLabel column of `datasets` gives its names."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise CaliNetError(f"{file.name} is a Parquet file, which needs pyarrow. {install_hint('tables')}") from None

    try:
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(file.data))
        check_count(table.metadata.num_rows, file.name)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        check_size(sum(group.total_byte_size for group in groups), f"{file.name}, unpacked,")
        names, labels = tuple(table.schema_arrow.names), _class_labels(table.schema_arrow.metadata or {})
        number = 0
        for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
            columns = [_values(column, labels.get(name)) for name, column in zip(names, batch.columns, strict=True)]
            for cells in zip(*columns, strict=True):
                number += 1
                yield Row(f"{file.name}, row {number}", names, cells)
    except CaliNetError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise CaliNetError(f"{file.name} is a damaged Parquet file ({str(error)[:100]}). Copy it again.") from None


def _values(column: Any, labels: dict[int, str] | None) -> list[Any]:
    if str(column.type) == "float":  # or 0.1 in 32 bits would be read as 0.10000000149
        column = column.cast("string").cast("double")
    return column.to_pylist() if labels is None else [labels.get(value) for value in column.to_pylist()]


def _class_labels(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features") or {}
    return {
        name: dict(enumerate(kind["names"]))
        for name, kind in features.items()
        if isinstance(kind, dict) and kind.get("_type") == "ClassLabel"
    }
