"""The items of one JSON array, read in bounded memory. `json.dump` writes an entire dataset on one line."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

_WHITESPACE = re.compile(r"[ \t\r\n]*")
_decode = json.JSONDecoder().raw_decode


class JsonArrayReader:
    """Iteration raises ValueError with the cause, and `line_number` then locates it."""

    def __init__(self, file: TextIO, max_item_characters: int) -> None:
        self._file, self._limit = file, max_item_characters
        self._buffer, self._index, self._discarded_lines, self._at_end = "", 0, 0, False

    @property
    def line_number(self) -> int:
        return 1 + self._discarded_lines + self._buffer.count("\n", 0, self._index)

    def __iter__(self) -> Iterator[Any]:
        self._consume("[")
        if self._peek() != "]":
            yield self._read_item()
            while self._peek() == ",":
                self._index += 1
                yield self._read_item()
        self._consume("]")
        if self._peek():
            raise ValueError("text follows the array")

    def _read_item(self) -> Any:
        self._peek()
        start = self._index
        try:
            item, self._index = _decode(self._buffer, start)
        except json.JSONDecodeError as error:
            self._index = error.pos
            # The buffer holds more than the limit, so an item that runs past its end is too long.
            is_truncated = error.pos - start > self._limit or error.msg.startswith("Unterminated")
            if self._at_end or not is_truncated:
                raise ValueError(error.msg) from error
        else:
            if self._index - start <= self._limit:
                return item
        raise ValueError(f"an item exceeds the limit of {self._limit:,} characters")

    def _consume(self, character: str) -> None:
        if self._peek() != character:
            raise ValueError("Expecting ',' or ']'" if character == "]" else f"Expecting {character!r}")
        self._index += 1

    def _peek(self) -> str:
        """The next character other than white space, or "" at the end. Buffers a complete item after it."""
        while True:
            self._index = _WHITESPACE.match(self._buffer, self._index).end()  # type: ignore[union-attr]
            if self._at_end or len(self._buffer) - self._index > self._limit:
                return self._buffer[self._index : self._index + 1]
            chunk = self._file.read(self._limit)
            self._discarded_lines += self._buffer.count("\n", 0, self._index)
            self._buffer, self._index, self._at_end = self._buffer[self._index :] + chunk, 0, not chunk
