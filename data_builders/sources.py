"""External tables as numbered records: parquet, CSV, JSON Lines and Hugging Face datasets."""

import csv
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Self, TextIO

import pyarrow as pa

from data_builders.errors import UserError
from data_builders.json_array import JsonArrayReader
from data_builders.literals import CsvRecord, parse_literal
from data_builders.rows import BATCH_ROWS, open_parquet

Record = dict[str, Any]  # lower-cased column name -> value
Line = int | None  # where a record starts in a text file
NumberedRecord = tuple[int, Line, Record]  # the row number counts from 1

MAX_ROW_CHARACTERS = 4_000_000  # of one line or one JSON array item; allows for columns of model responses
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 20
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
_FORMATS = ".parquet, .csv, .tsv, .jsonl or .json"
_SAVE_TO_DISK_FILES = ("state.json", "dataset_dict.json")
_JSON_HINT = "Write one object a line, or one array of objects"


@dataclass(frozen=True)
class ColumnMapping:
    """`--column` and `--constant`: a source's columns under the names that an importer reads."""

    columns: Mapping[str, str] = field(default_factory=dict)  # field -> column, or column.key for a nested value
    constants: Mapping[str, str] = field(default_factory=dict)  # field -> its value in every row

    @classmethod
    def parse(cls, columns: Sequence[str], constants: Sequence[str], known_fields: Collection[str]) -> Self:
        """Return the mapping of the `FIELD=COLUMN` and `FIELD=VALUE` arguments, for fields in `known_fields`."""
        mapped: dict[str, str] = {}
        fixed: dict[str, str] = {}
        for option, operand, arguments, values in (
            ("--column", "COLUMN", columns, mapped),
            ("--constant", "VALUE", constants, fixed),
        ):
            for argument in arguments:
                name, _, value = (part.strip() for part in argument.partition("="))
                if name.lower() not in known_fields or not value:
                    raise UserError(
                        f"{option} takes FIELD={operand}, not {argument!r}. FIELD is one of {', '.join(known_fields)}."
                    )
                if name.lower() in mapped | fixed:
                    raise UserError(f"--column and --constant set `{name}` twice. Remove one of them.")
                values[name.lower()] = value
        return cls(mapped, fixed)

    def apply(self, record: Record) -> Record:
        """Return `record` with the mapped fields. Raises ValueError if it lacks a mapped column."""
        if not (self.columns or self.constants):
            return record
        mapped = {name: _get_value(record, column) for name, column in self.columns.items()}
        renamed = {column.lower() for column in self.columns.values()}
        others = {name: value for name, value in record.items() if name not in renamed}
        return type(record)(others | mapped | dict(self.constants))


def format_columns(record: Record) -> str:
    """Return the first column names of `record`, quoted for an error message."""
    return ", ".join(f"{name!r:.40}" for name in islice(record, 20))


def _get_value(record: Record, column: str) -> Any:
    if column.lower() in record:
        return record[column.lower()]
    name, *keys = column.split(".")
    if name.lower() not in record:
        raise ValueError(
            f"--column names {column!r}, but the columns are {format_columns(record)}. "
            "For a fixed value, use --constant"
        )
    value = record[name.lower()]
    for key in keys:
        value = parse_literal(name, value)
        if not isinstance(value, Mapping) or key not in value:
            raise ValueError(f"--column names {column!r}, but `{name}` has no key {key!r}")
        value = value[key]
    return value


def _widen_floats(table: Any) -> Any:
    """Convert float32 to float64 through text, so that 0.1 does not become 0.10000000149."""

    def replace_type(original: pa.DataType, replacement: pa.DataType) -> pa.DataType:
        if pa.types.is_struct(original):
            return pa.struct([child.with_type(replace_type(child.type, replacement)) for child in original])
        if pa.types.is_list(original):
            return pa.list_(original.value_field.with_type(replace_type(original.value_type, replacement)))
        return replacement if pa.types.is_float32(original) else original

    row_type = pa.struct(table.schema)
    if (text_type := replace_type(row_type, pa.string())) == row_type:
        return table
    return table.cast(pa.schema(text_type)).cast(pa.schema(replace_type(row_type, pa.float64())))


@dataclass(frozen=True)
class InvalidRow:
    row: int
    line: Line
    cause: str


@dataclass
class Source:
    """A table to import. Reading it appends to `notes` what it ignored, and to `skipped` the invalid rows."""

    location: str  # a file, a dataset directory or a hub name
    split: str | None = None
    config: str | None = None
    mapping: ColumnMapping = field(default_factory=ColumnMapping)
    skip_invalid: bool = False
    invalid_row_hint: str = ""  # tells the user how to set `skip_invalid`, if the command can
    notes: list[str] = field(default_factory=list)
    skipped: list[InvalidRow] = field(default_factory=list)

    @property
    def path(self) -> Path:
        return Path(self.location)

    @property
    def stem(self) -> str:
        if self.path.is_file():
            return self.path.stem
        return "_".join(filter(None, [self.path.resolve().name, self.config, self.split]))

    def iter_records(self, is_puzzle: Callable[[Record], bool]) -> Iterator[tuple[Line, Record]]:
        """Yield each record with its line. A CSV file's header and delimiter are those that satisfy `is_puzzle`."""
        return ((line, record) for _, line, record in self.iter_numbered_records(is_puzzle))

    def iter_numbered_records(self, is_puzzle: Callable[[Record], bool]) -> Iterator[NumberedRecord]:
        """As `records`, with row numbers that count the skipped rows too."""
        for row, line, record in self._read_records(is_puzzle):
            try:
                yield row, line, self.mapping.apply(record)
            except ValueError as error:
                self.reject_row(str(error), row, line)

    def reject_row(self, cause: str, row: int, line: Line) -> None:
        """Record an invalid row if `skip_invalid` is set, and raise UserError otherwise."""
        if not self.skip_invalid:
            # An invalid first row usually means that the entire file is misread, which skipping does not fix.
            hint = self.invalid_row_hint if row > 1 else ""
            raise self.create_error(f"{cause.rstrip('.')}. {hint}".rstrip(), row=row, line=line)
        self.skipped.append(InvalidRow(row, line, cause.rstrip(".")))

    def _read_records(self, is_puzzle: Callable[[Record], bool]) -> Iterator[NumberedRecord]:
        suffix = self.path.suffix.lower()
        if not self.path.is_file():
            return self._iter_dataset_records()
        if self.split or self.config:
            raise UserError(f"--split and --config choose part of a dataset, but {self.location} is a single file.")
        if suffix == ".parquet":
            return self._iter_parquet_records()
        if suffix in (".csv", ".tsv", ".txt"):
            return self._iter_csv_records(is_puzzle)
        if suffix in (".jsonl", ".ndjson", ".json"):
            return self._iter_json_records()
        raise UserError(f"Cannot determine the format of {self.location} from its name. Save it as {_FORMATS}.")

    def create_error(self, cause: str, *, row: int | None = None, line: Line = None) -> UserError:
        """Return a UserError that names this source, `row`, `line` and `cause`."""
        position = (
            f"row {row} (line {line})" if row and line else f"row {row}" if row else f"line {line}" if line else ""
        )
        return UserError(f"{self.location}{', ' + position if position else ''}: {cause.rstrip('.')}.")

    def _normalize_columns(self, names: Iterable[str], line: Line = None) -> list[str]:
        columns = [name.strip().lower() for name in names]
        if len(set(columns)) < len(columns):
            for name, count in Counter(filter(None, columns)).items():
                if count > 1:
                    raise self.create_error(f"two columns are named {name!r:.40}. Rename or remove one", line=line)
        return columns

    def _iter_batch_records(self, batches: Iterable[Any]) -> Iterator[NumberedRecord]:
        tables = (batch.rename_columns(self._normalize_columns(batch.column_names)) for batch in batches)
        records = (record for table in tables for record in _widen_floats(table).to_pylist())
        return ((row, None, record) for row, record in enumerate(records, start=1))

    def _iter_parquet_records(self) -> Iterator[NumberedRecord]:
        with open_parquet(self.path) as file:
            for group in map(file.metadata.row_group, range(file.num_row_groups)):
                if group.total_byte_size > max(group.num_rows, 1) * MAX_ROW_CHARACTERS:
                    raise self.create_error(
                        f"its rows exceed the limit of {MAX_ROW_CHARACTERS:,} bytes. Remove large columns"
                    )
            yield from self._iter_batch_records(file.iter_batches(BATCH_ROWS))

    @contextmanager
    def _open_text(self) -> Iterator[TextIO]:
        try:
            with self.path.open(encoding="utf-8-sig", newline="") as file:
                yield file
        except UnicodeDecodeError as error:
            raise self.create_error('the text is not UTF-8. Save it as UTF-8 (in Excel, "CSV UTF-8")') from error

    def _iter_lines(self, file: TextIO) -> Iterator[str]:
        for line, text in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), start=1):
            if len(text) > MAX_ROW_CHARACTERS:
                cause = f"the line exceeds the limit of {MAX_ROW_CHARACTERS:,} characters. Write one puzzle a line"
                raise self.create_error(cause, line=line)
            yield text

    def _iter_json_records(self) -> Iterator[NumberedRecord]:
        """A file of one array, or of one value a line: `datasets` writes the second as .json too."""
        with self._open_text() as file:
            is_array = file.read(4096).lstrip().startswith("[")
            file.seek(0)
            for row, line, value in self._iter_json_array(file) if is_array else self._iter_json_lines(file):
                if isinstance(value, dict):
                    yield row, line, dict(zip(self._normalize_columns(value, line), value.values(), strict=True))
                else:
                    self.reject_row("each puzzle must be a JSON object, {...}", row, line)

    def _iter_json_array(self, file: TextIO) -> Iterator[tuple[int, Line, Any]]:
        reader = JsonArrayReader(file, MAX_ROW_CHARACTERS)
        try:
            yield from ((row, None, value) for row, value in enumerate(reader, start=1))
        except UnicodeDecodeError:
            raise
        except (ValueError, RecursionError) as error:
            raise self.create_error(
                f"cannot read the JSON array ({error}). {_JSON_HINT}", line=reader.line_number
            ) from error

    def _iter_json_lines(self, file: TextIO) -> Iterator[tuple[int, Line, Any]]:
        lines = ((line, text) for line, text in enumerate(self._iter_lines(file), start=1) if text.strip())
        for row, (line, text) in enumerate(lines, start=1):
            try:
                yield row, line, json.loads(text)
            except (ValueError, RecursionError) as error:
                self.reject_row(f"not valid JSON ({getattr(error, 'msg', error)}). {_JSON_HINT}", row, line)

    def _iter_csv_rows(self, delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not blank, with the line on which it starts."""
        with self._open_text() as file:
            reader = csv.reader(self._iter_lines(file), delimiter=delimiter, skipinitialspace=True, strict=strict)
            line = 1
            try:
                for cells in reader:
                    if any(stripped := [unicodedata.normalize("NFC", cell.strip()) for cell in cells]):
                        yield line, stripped
                    line = reader.line_num + 1
            except csv.Error as error:
                raise self.create_error(
                    f"not valid CSV ({error}). Look for a stray or missing quote", line=line
                ) from error

    def _find_header(self, is_puzzle: Callable[[Record], bool]) -> tuple[str, int]:
        """The delimiter, and how many rows (a title, Excel's `sep=;`) precede the header."""
        for delimiter in _DELIMITERS:
            first_rows = [
                cells for _, cells in islice(self._iter_csv_rows(delimiter, strict=False), _HEADER_SEARCH_ROWS)
            ]
            for index, names in enumerate(first_rows):
                with suppress(ValueError):  # a mapped column is missing
                    if is_puzzle(self.mapping.apply(dict.fromkeys((name.lower() for name in names), ""))):
                        return delimiter, index
        return ",", 0  # the importer then names the columns that it found

    def _iter_csv_records(self, is_puzzle: Callable[[Record], bool]) -> Iterator[NumberedRecord]:
        delimiter, rows_above = self._find_header(is_puzzle)
        rows = islice(self._iter_csv_rows(delimiter, strict=True), rows_above, None)
        header_line, header = next(rows, (1, []))
        if rows_above:
            self.notes.append(f"The header is on line {header_line}; the text above it was not read.")
        columns = self._normalize_columns(header, header_line)
        while columns and not columns[-1]:
            columns.pop()  # from a trailing delimiter; a value under it still counts as one too many
        for row, (line, cells) in enumerate(rows, start=1):
            if len(cells) < len(columns) or any(cells[len(columns) :]):
                hint = f". Quote a cell that contains {delimiter!r}" if len(cells) > len(columns) else ""
                cause = f"the header has {len(columns)} cells and this row has {len(cells)}, {cells!r:.80}{hint}"
                self.reject_row(cause, row, line)
            else:
                yield row, line, CsvRecord(zip(columns, cells, strict=False))

    def _iter_dataset_records(self) -> Iterator[NumberedRecord]:
        splits = self._load_dataset()
        if self.split not in splits and (self.split or len(splits) > 1):
            raise self.create_error(f"choose one of its splits with --split: {', '.join(splits)}")
        return self._iter_batch_records(splits[self.split or next(iter(splits))].with_format("arrow").iter(BATCH_ROWS))

    def _load_dataset(self) -> Any:
        is_directory = self.path.is_dir()
        has_file_suffix = self.path.suffix.lower() in re.findall(r"\.\w+", _FORMATS)
        if not is_directory and (has_file_suffix or not _HUB_NAME.fullmatch(self.location) or self.location[0] == "."):
            raise UserError(f"{self.location} does not exist. Give a {_FORMATS} file, or a hub name as OWNER/NAME.")
        try:
            import datasets
        except ImportError as error:
            raise UserError("Reading a Hugging Face dataset needs `pip install 'verl-puzzles[hub]'`.") from error
        is_saved = any((self.path / name).is_file() for name in _SAVE_TO_DISK_FILES)
        if is_saved and self.config:
            raise self.create_error("`save_to_disk` wrote this directory, which has no configurations. Remove --config")
        try:
            if is_saved:
                saved = datasets.load_from_disk(self.location)
                return saved if isinstance(saved, dict) else {str(saved.split or "train"): saved}
            return datasets.load_dataset(self.location, self.config)
        except Exception as error:  # `datasets` propagates the errors of its HTTP, file system and table libraries
            cause = " ".join(f"{type(error).__name__}: {error.__cause__ or error}".split())
            if is_directory:
                raise self.create_error(
                    f"`datasets` cannot load this directory ({cause}). Give one of its files"
                ) from error
            raise self.create_error(
                f"not a file here, and the Hugging Face hub did not serve it ({cause}). Check the name, the network "
                "and, for a private dataset, HF_TOKEN; or download its file elsewhere and import that"
            ) from error
