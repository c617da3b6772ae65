"""The manual says what the code does."""

import ast
import json
import re
from pathlib import Path

from llm_unlearn import cli
from llm_unlearn.recipe.reading import keys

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


def test_nothing_imports_from_a_higher_layer():
    table = (ROOT / "docs" / "architecture.md").read_text().split("\n## ")[0]
    layers = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?`) \|", table, re.M)))
    package = ROOT / "llm_unlearn"
    for path in set(package.rglob("*.py")) - set(package.glob("__*.py")):
        own = layers.index(path.relative_to(package).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("llm_unlearn"):
                for layer in node.module.split(".")[1:2] or [name.name for name in node.names]:
                    assert layers.index(layer) >= own, f"{path} imports {layer}"


if __name__ == "__main__":  # rewrites the key table
    page = ROOT / "docs" / "recipes.md"
    page.write_text(page.read_text().split("## Keys\n\n")[0] + "## Keys\n\n" + key_table())
