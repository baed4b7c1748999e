"""Lets Keras's `CSVLogger` gain columns, and append to a file that has other ones."""

import csv
from pathlib import Path
from typing import Any

import keras

from kerasrl_cb.utils.files import replacing


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{name}" if name.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else name


class CsvColumns:
    def __init__(self, logger: keras.callbacks.CSVLogger) -> None:
        self.logger = logger
        self._path = Path(logger.filename)

    def _read(self) -> tuple[list[str], list[list[str]]]:
        """The names after `epoch`, and the rows."""
        if not self._path.exists():
            return [], []
        with self._path.open(newline="", encoding="utf-8-sig") as file:
            rows = [
                row for row in csv.reader(file, delimiter=self.logger.sep) if "".join(row).strip()
            ]
        if not rows:
            return [], []
        header = [name.strip() for name in rows[0]]
        if header[0].lower() != "epoch":
            raise ValueError(
                f"CSVLogger cannot append to {self._path}: with the separator {self.logger.sep!r}, "
                f"its first column is {header[0]!r:.60}, not `epoch`. Pass the file's "
                "`separator`, or another file."
            )
        return header[1:], rows[1:]

    def on_train_begin(self, logs: object = None) -> None:
        if self.logger.append:
            self._read()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self.logger.on_train_begin(logs)

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        logs = {_as_text(name): value for name, value in logs.items()}
        if self.logger.keys is None or not logs.keys() <= set(self.logger.keys):
            self._rewrite(sorted(logs), epoch)
        self.logger.on_epoch_end(epoch, logs)

    def _rewrite(self, names: list[str], epoch: int) -> None:
        logger = self.logger
        logger.csv_file.close()
        header, rows = self._read()
        by_lower_case = {name.lower(): name for name in names}
        header = [n if n in names else by_lower_case.get(n.lower(), n) for n in header]
        header += [name for name in names if name not in header]
        # A run killed between a row and its checkpoint does that epoch again.
        if logger.keys is None and logger.params.get("resumed") and rows[-1:]:
            rows = rows[:-1] if rows[-1][0] == str(epoch) else rows
        with replacing(self._path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter=logger.sep)
            writer.writerow(["epoch", *header])
            writer.writerows(row + ["NA"] * (len(header) + 1 - len(row)) for row in rows)
        logger.csv_file = self._path.open("a", newline="", encoding="utf-8")
        logger.keys, logger.writer, logger.append_header = header, None, False
