"""The results of a run that has not finished: a partial file, and a journal from which the run can go on.

The journal's first line describes the job. Each later line is a checkpoint, written once its batch is on the disk, or a
relaxed structure, which may have to wait for earlier frames before it can be written.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ase.io.formats import get_compression

from equi_export.screening.batches import Outcomes
from equi_export.screening.labels import Labelled
from equi_export.screening.readers.frame import file_fingerprint
from equi_export.screening.sources import SourceFrame
from equi_export.screening.writers import output_suffix, writer_for


class Progress(NamedTuple):
    """How far into the input a run has come."""

    frames: int = 0
    skipped: int = 0
    digest: str = ""  # of the fingerprints of all those frames
    last: str = ""  # names the last of them in a message
    unconverged: int = 0

    def after(self, source: SourceFrame) -> Progress:
        digest = hashlib.sha256(f"{self.digest} ".encode() + source.identity()).hexdigest()
        last = str(source.path) if source.position is None else f"frame {source.position + 1} of {source.path}"
        return self._replace(frames=self.frames + 1, digest=digest, last=last)

    def matches(self, frames: Iterable[SourceFrame]) -> bool:
        """Take as many `frames` as the run has done, and return whether they are the same ones."""
        done = itertools.islice(frames, self.frames)
        return functools.reduce(Progress.after, done, Progress()).digest == self.digest


class Output:
    """The name that the user chose, which is replaced only when the run has finished."""

    def __init__(self, name: Path, force: bool) -> None:
        if name.exists() and not name.is_file():
            raise ValueError(f"{name} is not a regular file")
        # With `-o /dev/stdout >> log`, the name leads to the log, and the results would replace it.
        if name.exists() and any(map(name.samefile, _inherited_streams())):
            raise ValueError(f"{name} is an open stream of this command, whose file would be replaced: name a file")
        self.suffix, self.path = output_suffix(name), name.resolve()
        if not self.path.parent.is_dir():
            raise ValueError(f"the folder {self.path.parent} does not exist")
        self._force, self._checked = force, ""
        self._stem = Path(get_compression(self.path.name)[0]).stem
        self._scratch_name = re.compile(rf"{re.escape(self._stem)}\.partial\d*{re.escape(self.suffix)}([.-]journal)?")

    def check_replaceable(self) -> None:
        """Refuse to replace a file that holds anything but earlier results, such as a label that was added to them."""
        if self._force or not self.path.exists() or (state := file_fingerprint(self.path)) == self._checked:
            return
        try:
            if self.path.stat().st_size == 0 or writer_for(self.path, self.suffix).holds_only_results():
                self._checked = state
                return
            cause = ""
        except Exception as error:  # ASE's readers raise all kinds
            cause = f" (it cannot be read as {self.suffix}: {error})"
        advice = "choose another name, or replace it with --force"
        raise ValueError(f"{self.path} holds data that `run` did not write{cause}: {advice}")

    def is_scratch(self, path: Path) -> bool:
        return bool(self._scratch_name.fullmatch(path.name)) and path.parent.samefile(self.path.parent)

    def start(self, job: Mapping[str, Any]) -> Path:
        """Begin a partial file, under a name that no earlier one has."""
        for number in itertools.count():
            path = self.path.with_name(f"{self._stem}.partial{number or ''}{self.suffix}")
            with contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)
                break
        try:
            _journal_of(path).write_text(json.dumps({**job, "output": self.path.name, "version": 2}) + "\n")
        except OSError:
            _remove(path)
            raise
        return path

    def unfinished(self, job: Mapping[str, Any]) -> Path | None:
        """The latest partial file of this output, if there is one."""
        paths = [path for path in self.path.parent.iterdir() if self.is_scratch(path) and _journal_of(path).exists()]
        for path in sorted(paths, key=lambda path: _journal_of(path).stat().st_mtime_ns, reverse=True):
            with _journal_of(path).open("rb") as journal:
                earlier = _entry(journal.readline())
            if earlier.get("output") != self.path.name:
                continue
            if changed := [name for name in job if earlier.get(name) != job[name]]:
                raise ValueError(f"{path} was begun with another {changed[0]}. Leave out --resume to start again")
            return path
        return None


class PartialOutput:
    """A file that holds whole frames, `written` of them, whenever a method returns or raises."""

    def __init__(self, output: Output, path: Path, notify: Callable[[str], None]) -> None:
        self.output, self.path, self._notify = output, path, notify
        self.progress, self.written = Progress(), 0
        self._mark: Any = None
        self.waiting: dict[int, dict[str, Any]] = {}  # the journal's relaxed structures that are not written yet
        self._writer = writer_for(path, output.suffix)
        self._journal = _journal_of(path).open("a+b", buffering=0)
        try:  # on the journal itself, where filelock would leave one more file beside the user's results
            fcntl.flock(self._journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._journal.close()
            raise ValueError(f"another run is still writing {path}") from None
        except OSError:
            pass  # some cluster file systems have no locks

    def replay(self) -> None:
        """Go to the journal's last whole checkpoint, and drop whatever was written after it."""
        with _journal_of(self.path).open("rb") as journal:
            self.is_of_first_release = "version" not in json.loads(journal.readline())
            length = journal.tell()
            for entry in itertools.takewhile(bool, map(_entry, journal)):
                length = journal.tell()
                if "state" in entry:
                    self.waiting[entry["number"]] = entry
                else:
                    self._reach(**entry)
        self._journal.truncate(length)
        self._writer.go_back(self._mark)

    def append(self, outcomes: Outcomes) -> None:
        """Write the frames that have results, and note the others as skipped."""
        frames = [outcome for _, outcome in outcomes if isinstance(outcome, Labelled)]
        skips = [f"{source}: {outcome}" for source, outcome in outcomes if isinstance(outcome, str)]
        progress = functools.reduce(Progress.after, (source for source, _ in outcomes), self.progress)
        unconverged = progress.unconverged + sum(not one.atoms.info.get("relax_converged", True) for one in frames)
        progress = progress._replace(skipped=progress.skipped + len(skips), unconverged=unconverged)
        with self._naming_the_disk():
            try:
                mark: Any = self._writer.append(frames) if frames else self._mark
            except BaseException:
                self._writer.go_back(self._mark)
                raise
            checkpoint = {"progress": progress, "written": self.written + len(frames), "mark": mark, "skips": skips}
            self._reach(**checkpoint)
            self._record(checkpoint)

    def keep_waiting(self, number: int, key: str, state: dict[str, Any]) -> None:
        """Record the relaxation of the run's frame `number`. `key` changes whenever that frame does."""
        self.waiting[number] = {"number": number, "key": key, "state": state}
        with self._naming_the_disk():
            self._record(self.waiting[number])

    def _record(self, entry: dict[str, Any]) -> None:
        line = json.dumps(entry, default=lambda array: array.tolist()).encode() + b"\n"
        while line:  # a write to a nearly full disk takes a part, and only the next one raises
            line = line[self._journal.write(line) :]

    @contextlib.contextmanager
    def _naming_the_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(f"cannot write to {self.path.parent}: {error}. Is the disk full?") from error

    def _reach(self, progress: Sequence[Any], written: int, mark: Any, skips: Sequence[str]) -> None:
        self.progress, self.written, self._mark = Progress(*progress), written, mark
        self.waiting = {number: entry for number, entry in self.waiting.items() if number >= self.progress.frames}
        for message in skips:
            self._notify(f"skipped {message}")

    def finish(self) -> None:
        self.output.check_replaceable()  # another program may have written it during the run
        os.replace(self.path, self.output.path)
        _remove(self.path)

    def close(self) -> None:
        self._journal.close()

    def discard(self) -> None:
        _remove(self.path)


def _inherited_streams() -> list[Path]:
    """The files that the shell opened for this command. Those that Python opens are not inheritable."""
    return [path for path in Path("/dev/fd").iterdir() if path.exists() and os.get_inheritable(int(path.name))]


def _journal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.journal")


def _remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    _journal_of(path).unlink(missing_ok=True)


def _entry(line: bytes) -> dict[str, Any]:
    """A line of the journal. It is empty if the line was cut short."""
    try:
        return json.loads(line) if line.endswith(b"\n") else {}
    except ValueError:
        return {}
