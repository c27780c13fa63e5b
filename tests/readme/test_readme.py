import re
from pathlib import Path

from trainer_plugins.training.run import run_of

ROOT = Path(__file__).parents[2]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def test_the_script_learns_to_count_with_our_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script,), names = blocks("python"), {}
    exec(script, names)
    assert run_of(names["trainer"].optimizer).placement.offload
    assert names["trainer"].evaluate(names["counting"])["eval_loss"] < 1  # chance is 3.5


def test_the_one_line_change_gives_subclasses_of_the_stock_classes():
    (change,), stock, ours = blocks("diff"), {}, {}
    for line, names in zip(change.splitlines(), (stock, ours), strict=True):
        exec(line[1:], names)
    assert all(stock[name] in ours[name].__bases__ for name in ("Trainer", "TrainingArguments"))


def test_make_targets_and_links_exist():
    makefile = (ROOT / "Makefile").read_text()
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        text = page.read_text()
        for target in re.findall(r"(?:^|`)make ([a-z-]+)", text, re.MULTILINE):
            assert f"\n{target}:" in makefile, (page.name, target)
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
            assert (page.parent / link).exists(), (page.name, link)
