"""Prunes and distils `net.pt2` in this process, and says how it goes. See sample_project.py."""

import secateur
from secateur.spec.events import Event, Log


def on_event(event: Event) -> None:
    if isinstance(event, Log):
        print(event.message)


result = secateur.run(
    [{"type": "prune", "budget": {"macs": 0.25}, "align": 8}, {"type": "distill", "epochs": 2}],
    model=secateur.load_model("net.pt2"),
    dataset=secateur.load_dataset("images"),
    on_event=on_event,
)
print(f"Top-1 went from {result.before.top1:.1%} to {result.after.top1:.1%}.")
print("The report is", result.save("from-library"))
