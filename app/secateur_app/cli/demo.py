"""`secateur demo`."""

import signal


def demo() -> None:
    """Train, prune and distil a small model over HTTP, and time the result. Needs no network."""
    from secateur_app.demo.tour import run

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the service is stopped too
    run()
