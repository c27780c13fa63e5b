"""Whether a checkpoint's files are whole, found without loading their tensors."""

import io
import json
import pickletools
from pathlib import Path

from safetensors import SafetensorError, safe_open

_PICKLES = (".pdparams", ".pdopt", ".pth", ".distcp", ".metadata")


def check_checkpoint(folder: Path) -> None:
    for path in sorted([*folder.glob("*"), *folder.glob("*/*.distcp"), *folder.glob("*/*.metadata")]):
        try:
            if path.suffix == ".json":
                json.loads(path.read_bytes())
            elif path.suffix == ".safetensors":
                with safe_open(path, "np"):  # it checks that the header's tensors fill the file exactly
                    pass
            elif path.suffix in _PICKLES:
                with _Skipping(io.FileIO(path)) as file:
                    for _ in pickletools.genops(file):
                        pass
        except (ValueError, SafetensorError) as error:
            raise ValueError(f"{path} is truncated or damaged ({error}). Resume from an earlier checkpoint.") from error


def is_finished(folder: Path) -> bool:
    """Of a save in the background, whose writers may have been killed after the trainer wrote its own small files."""
    try:
        check_checkpoint(folder)
    except ValueError:
        return False
    indexes = [json.loads(path.read_bytes()) for path in folder.glob("*.index.json")]
    listed = {name for index in indexes for name in index.get("weight_map", {}).values()}
    has_optimizer = any(folder.glob("optimizer*")) or not (folder / "scheduler.pdparams").exists()
    return has_optimizer and all((folder / name).is_file() for name in listed)


class _Skipping(io.BufferedReader):
    """Seeks past a tensor's bytes, and gives zeros for as many as are there."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 2**20:
            return super().read(size)
        start = self.tell()
        return bytes(self.seek(min(start + size, self.seek(0, io.SEEK_END))) - start)
