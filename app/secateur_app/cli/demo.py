"""`secateur demo`."""


def demo() -> None:
    """Train, prune and distil a small model over HTTP, and time the result. Needs no network."""
    from secateur_app.demo.tour import run

    run()
