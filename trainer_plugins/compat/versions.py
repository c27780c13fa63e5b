"""The versions of Paddle and its trainers, and the errors that name them. Importing this does not import Paddle."""

import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

TRAINERS = ("paddlenlp", "paddleformers")
TESTED = (("3.3.1", "paddlenlp", "3.0.0b4"), ("3.3.1", "paddleformers", "1.2.0"), ("2.6.2", "paddlenlp", "2.8.1"))
_TESTED_TEXT = "; ".join(f"Paddle {paddle} with {name} {version}" for paddle, name, version in TESTED)
_PACKAGE = Path(__file__).parents[1]


def installed_trainers() -> list[str]:
    return [name for name in TRAINERS if name in sys.modules or find_spec(name)]


def paddle_version() -> str:
    require_paddle()
    import paddle

    return paddle.__version__


def of(package: str) -> str:
    return paddle_version() if package == "paddle" else _version(package)


def describe() -> str:
    """For example "Paddle 3.3.1, paddlenlp 3.0.0b4"."""
    return ", ".join([f"Paddle {paddle_version()}", *(f"{name} {_version(name)}" for name in installed_trainers())])


def require_paddle() -> None:
    if "paddle" not in sys.modules and not find_spec("paddle"):
        raise ModuleNotFoundError(
            "trainer_plugins needs Paddle, which is not installed. Run `pip install paddlepaddle==3.3.1` for the CPU, "
            "or for a card install paddlepaddle-gpu==3.3.1 from Paddle's own index, as this package's README shows.",
            name="paddle",
        )


def require_trainer(*names: str) -> list[str]:
    """Those of the trainers `names` that are installed, which has to be one at least."""
    require_paddle()
    found = [name for name in names if name in installed_trainers()]
    if not found:
        raise ModuleNotFoundError(
            f"trainer_plugins needs {' or '.join(names)}, which is not installed. Install this package with the extra "
            f"{' or '.join(f'[{name}]' for name in names)}"
            + (", or with [paddlenlp2] on Paddle 2.6." if "paddlenlp" in names else "."),
            name=names[0],
        )
    return found


def is_paddle_2() -> bool:
    return paddle_version().startswith("2.")


def require_paddle_3(feature: str) -> None:
    if is_paddle_2():
        raise RuntimeError(
            f"{feature} needs Paddle 3, and this is {paddle_version()}. Upgrade Paddle to use it. For a card it comes "
            "from Paddle's own index and not from PyPI: this package's README has the command."
        )


@cache
def warn_if_untested(trainer: str | None = None) -> None:
    """Checks Paddle alone, or its pairing with a trainer."""
    found = (paddle_version(), trainer, _version(trainer)) if trainer else (paddle_version(),)
    if found not in [tested[: len(found)] for tested in TESTED]:
        warnings.warn(
            f"trainer_plugins is untested on Paddle {found[0]}{f' with {trainer} {found[-1]}' if trainer else ''}. "
            f"It is tested on {_TESTED_TEXT}. Run `python -m trainer_plugins check` before you rely on it.",
            RuntimeWarning,
            stacklevel=2,
        )


def missing(what: str) -> RuntimeError:
    return RuntimeError(
        f"trainer_plugins needs a name that is missing from this installation ({describe()}): {what}. "
        f"Install one of the tested pairings: {_TESTED_TEXT}."
    )


def failed_self_test(what: str, finding: object) -> RuntimeError:
    return RuntimeError(
        f"trainer_plugins has to {what}, and its self-test of that fails on this installation ({describe()}): "
        f"{finding}. Install one of the tested pairings: {_TESTED_TEXT}."
    )


@contextmanager
def naming_versions() -> Iterator[None]:
    """Explains a name of Paddle or a trainer that this package's own code has failed to find."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        if _is_missing_name(error):
            raise missing(str(error)) from error
        raise


def _is_missing_name(error: AttributeError | ImportError) -> bool:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name != "__getattr__"]
    if not Path(frames[-1].filename).is_relative_to(_PACKAGE):
        return False
    if isinstance(error, ImportError):
        return (error.name or "").startswith("paddle") and error.name not in ("paddle", *TRAINERS)
    kinds = (error.obj if isinstance(error.obj, type) else type(error.obj)).__mro__
    homes = [str(getattr(error.obj, "__name__", "")), *(kind.__module__ for kind in kinds)]
    return any(home.startswith("paddle") for home in homes)


def _version(trainer: str) -> str:
    """A trainer's own `__version__` has a suffix that its release lacks."""
    return next((found.version for found in metadata.distributions(name=trainer)), "of unknown version")
