"""The command line: options in, the Python functions' results out."""

import json
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from llm_unlearn import api, display
from llm_unlearn.errors import OutcomeError, UnlearnError
from llm_unlearn.runtime import garbage
from llm_unlearn.runtime.progress import is_rank_zero, log
from llm_unlearn.version import __version__


class Program(click.Group):
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """The start of a process that is ours alone."""
        garbage.expect_imports()
        return super().__call__(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        """Every process shows its own error: the launcher may stop the others before they can."""
        try:
            return super().invoke(ctx)
        except (UnlearnError, OSError) as error:
            process = "" if is_rank_zero() else f" in process {os.environ['RANK']}"
            click.echo(f"Error{process}: {error}", err=True)
            sys.exit(getattr(error, "exit_status", 1))
        except RuntimeError as error:
            if type(error).__name__ != "OutOfMemoryError":  # by name: torch is imported late
                raise
            raise click.ClickException(
                "The GPU is out of memory. Lower model.batch_tokens, "
                "or set model.gradient_checkpointing=true."
            ) from error


@click.group(cls=Program, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Forecast what unlearning will damage, unlearn, and compare with a retrained model.

    Each command takes trailing KEY=VALUE overrides, such as unlearn.epochs=8.
    """
    # oneDNN keeps a kernel for each shape of a product, and its usual 1,024 take up to 0.8 GB.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "256")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "256")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO if is_rank_zero() else logging.ERROR)
    log.propagate = False


def show(text: object) -> None:
    if is_rank_zero():
        click.echo(text)


def options(*decorators: Callable) -> Callable:
    def apply(command: Callable) -> Callable:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def out(meaning: str) -> Callable:
    return click.option("--out", required=True, metavar="PATH", help=meaning)


def conditions(_context: Any, _option: Any, given: tuple[str, ...]) -> dict[str, list[str]] | None:
    found: dict[str, list[str]] = {}
    for column, _, value in (text.partition("=") for text in given):
        if not value:
            raise click.BadParameter("Write COLUMN=VALUE, as in customer=c17.")
        found.setdefault(column, []).append(value)
    return found or None


OVERRIDES = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
RECIPE_OPTION = click.option("--recipe", help="A YAML file or a shipped recipe.")
SETTINGS = options(RECIPE_OPTION, OVERRIDES)
RECIPE = options(click.argument("recipe"), OVERRIDES)
MODEL = click.option("--model", help="A causal language model: a folder or a hub name.")
ADAPTER = click.option("--adapter", help="A PEFT adapter for the model.")
BASE = click.option("--base", help="Without an adapter, the model that it was fine-tuned from.")
DATA = click.option("--data", help="A file of rows.")
METHOD = click.option(
    "--method", help="erase (the default), retrain, npo and others, or FILE.py:NAME."
)
STRICT = click.option(
    "--strict/--no-strict",
    default=None,
    help="Exit with status 3 after a bad outcome or a failed audit. All but `run` do by default.",
)
REQUEST = options(
    MODEL,
    ADAPTER,
    click.option("--forget", help="A file of the rows to forget."),
    click.option("--retain", help="A file of the rows to keep."),
    click.option("--data", help="Instead of those two, one file of all rows, and one of the next."),
    click.option("--forget-ids", metavar="FILE", help="The ids to forget, one a line."),
    click.option(
        "--forget-where",
        multiple=True,
        callback=conditions,
        metavar="COLUMN=VALUE",
        help="Forget the rows that have this value; may be repeated.",
    ),
    click.option(
        "--forget-containing",
        multiple=True,
        callback=lambda _context, _option, texts: list(texts) or None,
        metavar="TEXT",
        help="Forget the rows that have this text in any turn; may be repeated.",
    ),
    click.option("--earlier", help="A file of rows that must stay forgotten."),
    click.option("--secrets", metavar="FILE", help="More strings to keep secret, one a line."),
)


@main.command()
@options(RECIPE, out("The run folder."), STRICT)
@click.option("--stages", help="Only these stages, separated by commas.")
@click.option("--trial", type=int, help="Only this unlearning, as `trials` numbers them.")
def run(stages: str | None, **arguments: Any) -> None:
    """Run a recipe's stages, skipping those that are finished."""
    chosen = [name.strip() for name in stages.split(",")] if stages else None
    show(display.run_summary(api.run(stages=chosen, **arguments)))


@main.command()
@options(MODEL, DATA, out("The adapter's folder, or the model's."), SETTINGS)
def finetune(**arguments: Any) -> None:
    """Fine-tune a LoRA adapter, or all weights with lora.enabled=false."""
    show(api.finetune(**arguments))


@main.command()
@options(REQUEST, BASE, METHOD, out("The ranking, a CSV file."), SETTINGS)
def rank(**arguments: Any) -> None:
    """Rank rows by the damage that unlearning will do to them."""
    show(display.at_risk(ranking := api.rank(**arguments)))
    show(f"\n{display.next_after_rank(ranking, arguments['out'])}")


@main.command()
@options(
    REQUEST, BASE, METHOD, out("An adapter with --adapter, else a merged model."), STRICT, SETTINGS
)
def unlearn(**arguments: Any) -> None:
    """Make a model forget rows."""
    outcome = api.unlearn(**arguments)
    show(f"{outcome}\n\n{display.next_after_unlearn(outcome, arguments['out'])}")


@main.command()
@options(MODEL, ADAPTER, out("The merged model's folder."), SETTINGS)
def export(**arguments: Any) -> None:
    """Merge an adapter into its model."""
    show(api.export(**arguments))


@main.command()
@options(MODEL, ADAPTER, DATA, out("Each row's NLL, a CSV file."), SETTINGS)
def measure(**arguments: Any) -> None:
    """Measure each row's negative log-likelihood."""
    table = api.measure(**arguments)
    show(f"Mean NLL of {len(table)} rows: {table['nll'].mean():.4f}")


@main.command()
@click.option("--scores", required=True, help="A table of ids and scores.")
@click.option("--shifts", required=True, help="A table of ids and measured changes.")
@options(out("The correlations, a CSV file."), SETTINGS)
def correlate(**arguments: Any) -> None:
    """Judge scores against measured changes."""
    show(display.correlations(api.correlate(**arguments)))


@main.command()
@click.option("--reference", multiple=True, help="A retrained model or adapter; may be repeated.")
@click.option("--before", help="The model or adapter before unlearning, if it has moved.")
@options(REQUEST, out("A folder for the metrics, verdict and report."), STRICT, SETTINGS)
def audit(**arguments: Any) -> None:
    """Judge whether unlearning worked."""

    def show_verdict(result: dict[str, Any]) -> None:
        show(f"{display.verdict(result)}\n\nReport: {Path(arguments['out']) / 'report.html'}")
        show(display.next_after_audit(result))

    try:
        show_verdict(api.audit(**arguments))
    except OutcomeError as error:
        show_verdict(error.result)
        raise


@main.command()
@click.argument("log")
@click.option("--retain-log", help="The log of a model retrained without the forget rows.")
@SETTINGS
def compare(**arguments: Any) -> None:
    """Print TOFU's summary metrics of an evaluation log, as JSON."""
    show(json.dumps(api.compare(**arguments), indent=2))


@main.command()
@click.argument("folder")
@click.argument("more", nargs=-1, metavar="[FOLDER]... [KEY=VALUE]...")
@click.option("--out", metavar="PATH", help="A folder for a comparison of the runs.")
@RECIPE_OPTION
def report(folder: str, more: tuple[str, ...], **arguments: Any) -> None:
    """Write a folder's report.html again or, with --out, compare runs."""
    overrides = [word for word in more if "=" in word and not Path(word).is_dir()]
    others = [word for word in more if word not in overrides]
    show(api.report(folder, *others, overrides=overrides, **arguments))


@main.command()
@RECIPE
def fetch(**arguments: Any) -> None:
    """Download a recipe's models and data for a machine that is offline."""
    api.fetch(**arguments)
    show("The models and data are in place.")


@main.command()
@RECIPE
def trials(**arguments: Any) -> None:
    """List a recipe's methods, seeds and swept settings, numbered for `run --trial`."""
    for number, trial in enumerate(api.trials(**arguments)):
        show(" ".join(map(str, [number, *trial])).strip())
