"""Running a job in this process. Only here does a command load torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import secateur
from secateur.report.summary import SUMMARY_FILE, summarise
from secateur.spec.errors import Interrupted, InvalidRequestError
from secateur.spec.events import Event, Log, Progress
from secateur.spec.jobs import Job, Outcome
from secateur_app.cli.exits import InterruptedCommandError, interruptible
from secateur_app.cli.plan import Invocation
from secateur_app.cli.progress import Bar, describe
from secateur_app.cli.terminal import say


def run(invocation: Invocation, folder: Path) -> Outcome:
    model, dataset, request = invocation.model, invocation.dataset, invocation.recipe.request()
    if stored := next((source.id for source in (model, dataset) if source and source.id), None):
        raise InvalidRequestError(f"{stored} is on a server; add --server URL to run the job there")
    if request.get("webhook") or any(s and s.options.get("url") for s in (model, dataset)):
        raise InvalidRequestError("only a service calls a `url` or a `webhook`; add --server URL")

    def on_event(event: Event) -> None:
        match event:
            case Progress(_, phase, fraction, eta) if fraction < 1:
                bar.show(fraction, describe(phase, eta))
            case Log(level="warning"):
                say(f"warning: {event.message}")

    fate = "The job ran in this process, and has ended with it. Nothing was saved."
    with Bar(invocation.title) as bar:
        with interruptible(fate), _saving_the_best(folder, bar):
            bar.show(0, "reading the inputs")
            loaded = secateur.load_model(model.path, **model.options) if model else None
            request = invocation.recipe_for(loaded.card if loaded else None).request()
            result = secateur.run(
                **{field: value for field, value in request.items() if field in Job.model_fields},
                model=loaded,
                dataset=secateur.load_dataset(dataset.path, **dataset.options) if dataset else None,
                on_event=on_event,
            )
        with interruptible(f"The job had finished, but {folder} lacks some of its files."):
            bar.show(0.99, "writing and checking the files")
            result.save(folder, title=invocation.title)
            changed = invocation.recipe.changes_model
            summary = summarise(result.outcome, changed=changed, title=invocation.title)
            (folder / SUMMARY_FILE).write_text(summary, "utf-8")
        bar.show(1, "succeeded")
    return result.outcome


@contextmanager
def _saving_the_best(folder: Path, bar: Bar) -> Iterator[None]:
    """On Ctrl-C, write the files of the best model so far, if the job has one."""
    try:
        yield
    except Interrupted as interrupt:
        with interruptible(f"{folder} may have some files of the best model so far."):
            bar.show(0.99, "saving the best model so far")
            names = interrupt.save(folder)
        raise InterruptedCommandError(
            f"interrupted. The best model so far is in {folder}, unscored: {', '.join(names)}"
        ) from None
