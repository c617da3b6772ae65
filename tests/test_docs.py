"""The manual says what the code does."""

import ast
import json
import re
import shlex
from pathlib import Path

import pandas as pd
from launch import command

from llm_unlearn import cli
from llm_unlearn.recipe.reading import keys
from llm_unlearn.unlearning.methods import METHODS

ROOT = Path(__file__).parents[1]


def key_table():
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    lines += [f"| `{key}` | `{json.dumps(f.default)}` | {f.description} |" for key, f in keys()]
    return "\n".join(lines) + "\n"


def test_the_key_table_is_the_codes():
    assert (ROOT / "docs" / "recipes.md").read_text().split("## Keys\n\n")[1] == key_table()


def test_every_command_is_listed():
    listed = re.findall(r"^\| `(\w+) [^`]+` \|", (ROOT / "docs" / "commands.md").read_text(), re.M)
    assert sorted(listed) == sorted(cli.main.commands)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def test_the_commands_of_the_manual_run(world, tmp_path, monkeypatch, capsys):
    def real(text):
        return text.replace("MODEL", str(world.model)).replace("ADAPTER", str(world.adapter))

    monkeypatch.chdir(tmp_path)
    rows = pd.read_json(world.everything, lines=True)[["question", "answer"]]
    rows[:13].to_csv("retain.csv", index=False)
    rows[13:].to_csv("forget.csv", index=False)
    chats = pd.read_json(world.everything, lines=True)[["question", "answer"]].apply(
        lambda row: [
            {"role": "user", "content": row["question"]},
            {"role": "assistant", "content": row["answer"]},
        ],
        axis=1,
    )
    chats = chats.rename("messages").rename_axis("id").reset_index()
    chats[:3].to_json("holdout.jsonl", orient="records", lines=True)
    tickets = chats[3:].assign(customer=["c17", "c42", "c99", "c1", "c2"] * 3)
    tickets.to_json("tickets.jsonl", orient="records", lines=True)
    Path("ours.yaml").write_text(real(*blocks("docs/request.md", "yaml")))
    Path("my_loss.py").write_text(*blocks("docs/methods.md", "python"))
    pages = ["README.md", "docs/request.md", "docs/methods.md"]
    script = "".join(block for page in pages for block in blocks(page, "bash"))
    lines = [
        shlex.split(real(line), comments=True) for line in script.replace("\\\n", "").split("\n")
    ]
    quick = ["audit={max_new_tokens: 2, relearning_epochs: 1}"]
    for words in lines:
        if words[:1] == ["llm-unlearn"] and words[1] != "run":
            # The tiny model was trained on the holdout rows too, so no verdict means anything.
            lenient = ["--no-strict"] if words[1] == "audit" else []
            assert command(*words[1:], *lenient, *quick).exit_code == 0, words
    assert "still_forgotten" in Path("audit-c42/audit.json").read_text()
    assert Path("unlearned/adapter_config.json").exists()
    assert Path("capped/adapter_config.json").exists()
    exec(real(*blocks("docs/request.md", "python")))
    assert "risk" in capsys.readouterr().out


def test_the_example_of_the_theory_holds():
    exec(*blocks("docs/theory.md", "python"))


def test_every_method_is_described():
    page = (ROOT / "docs" / "methods.md").read_text()
    assert sorted(re.findall(r"^\| `(\w+)` \|", page.split("\n## ")[2], re.M)) == sorted(METHODS)


def test_nothing_imports_from_a_higher_layer():
    table = (ROOT / "docs" / "architecture.md").read_text().split("\n## ")[0]
    layers = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?`) \|", table, re.M)))
    package = ROOT / "llm_unlearn"
    for path in set(package.rglob("*.py")) - set(package.glob("__*.py")):
        own = layers.index(path.relative_to(package).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                for alias in node.names:
                    whole = ".".join(filter(None, [getattr(node, "module", ""), alias.name]))
                    if whole.startswith("llm_unlearn"):
                        assert whole.split(".")[1] in layers[own:], f"{path} imports {whole}"


if __name__ == "__main__":  # rewrites the key table
    page = ROOT / "docs" / "recipes.md"
    page.write_text(page.read_text().split("## Keys\n\n")[0] + "## Keys\n\n" + key_table())
