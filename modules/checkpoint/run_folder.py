"""A run's folder and its checkpoints."""

from pathlib import Path

from rangeseg.common.errors import UserError, refuse
from rangeseg.common.files import LOCK, PARTIAL, check_folder
from rangeseg.common.text import printable
from rangeseg.modules.checkpoint import Checkpoint
from rangeseg.modules.checkpoint.tensor_file import DamagedCheckpoint

CODE_LISTING = "user_code.json"


class RunFolder:
    """The folder in which a run keeps its checkpoints."""

    def __init__(self, path: Path) -> None:
        if printable(str(path)) != str(path):
            raise UserError(f"{path} is not UTF-8, which TensorBoard needs. Choose another name.")
        self.path = path
        self.last, self.previous = path / "last.pt", path / "previous.pt"
        self.objects = path / "objects.npz"  # a cache, while a run on many scans is unfinished

    @property
    def resumable(self) -> bool:
        return self.last.is_file() or self.previous.is_file()

    def refuse_if_used(self) -> None:
        if not self.path.exists():
            check_folder(self.path)
            return
        if self.resumable:
            raise UserError(
                f"{self.path} holds a run already. Continue it with --resume {self.path}, "
                "or choose another name with -n."
            )
        if self.path.is_file() or any(
            p.name != LOCK and p.suffix != PARTIAL for p in self.path.iterdir()
        ):
            raise UserError(f"{self.path} exists and is not empty. Choose another name with -n.")

    def save(self, name: str, checkpoint: Checkpoint) -> None:
        path = self.path / name
        checkpoint.save(path, self.previous if path == self.last else None)

    def newest_whole(self) -> tuple[Path, Checkpoint]:
        """Return the newest undamaged checkpoint from which the run can continue, with its path."""
        problems = []
        for path in (self.last, self.previous):
            if not path.exists():
                problems.append(f"{path} is missing.")
                continue
            try:
                checkpoint = Checkpoint.read(path)
            except DamagedCheckpoint as error:
                problems.append(str(error))
                continue
            if checkpoint.state is None:
                raise UserError(f"{path} holds weights only. Start a new run from it with -p.")
            return path, checkpoint
        refuse(problems, "Start a new run from best.pt with -p, if that is whole.")
        raise AssertionError

    def set_last_aside(self) -> str:
        """Rename a damaged last.pt, so that the next save keeps previous.pt. Return a warning."""
        problem = "missing"
        if self.last.exists():
            problem = "truncated or damaged"
            self.last.replace(self.path / "damaged.pt")
        return f"warning: {self.last} is {problem}. Falling back to {self.previous.name}."
