"""What the package's source asks of Paddle, read from that source so that no list can go stale."""

import ast
import re
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "trainer_plugins"
TREES = {str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}

# The class of an object, by the last word of the expression that gives it. An annotation of an argument also tells.
_CLASSES = {
    "stream": "paddle.device.Stream",
    "compute_stream": "paddle.device.Stream",
    "Stream": "paddle.device.Stream",
    "stream_base": "paddle.base.core.CUDAStream",
    "event": "paddle.device.Event",
    "Event": "paddle.device.Event",
    "event_base": "paddle.base.core.CUDAEvent",
    "Tensor": "paddle.Tensor",
}


def names() -> dict[str, set[str]]:
    """Each dotted name, such as `paddle.device.Stream.wait_event`, with the files that use it."""
    found = defaultdict(set)
    for file, tree in TREES.items():
        imported = dict(_imports(tree))
        for name in (*imported.values(), *_attributes(tree, imported, {})):
            found[name].add(file)
    return found


def strings(pattern: str) -> set[str]:
    texts = (node.value for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return {text for text in texts if isinstance(text, str) and re.fullmatch(pattern, text)}


def attributes(pattern: str) -> set[str]:
    found = (node.attr for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {name for name in found if re.fullmatch(pattern, name)}


def _imports(tree):
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            full = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if full.partition(".")[0] == "paddle":
                yield alias.asname or alias.name, full


def _attributes(node, imported, arguments):
    if isinstance(node, ast.FunctionDef):
        annotated = {one.arg: getattr(one.annotation, "id", None) for one in node.args.args + node.args.kwonlyargs}
        arguments = arguments | {name: _CLASSES.get(kind) for name, kind in annotated.items()}
    if isinstance(node, ast.With):  # what it binds is no object of Paddle's, even if it is named `stream`
        arguments = arguments | dict.fromkeys(getattr(item.optional_vars, "id", None) for item in node.items)
    reads = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)
    if reads and (owner := _dotted(node.value, imported) or _class_of(node.value, arguments)):
        yield f"{owner}.{node.attr}"
    for child in ast.iter_child_nodes(node):
        yield from _attributes(child, imported, arguments)


def _dotted(node, imported):
    if isinstance(node, ast.Attribute):
        return (owner := _dotted(node.value, imported)) and f"{owner}.{node.attr}"
    return imported.get(getattr(node, "id", None))


def _class_of(node, arguments):
    node = node.func if isinstance(node, ast.Call) else node
    if isinstance(node, ast.Name) and node.id in arguments:
        return arguments[node.id]
    return _CLASSES.get(getattr(node, "attr", None) or getattr(node, "id", "").lstrip("_"))
