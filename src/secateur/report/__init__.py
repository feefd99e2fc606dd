"""A job's report. `exhibits` and `pictures` need torch; the page is rendered without it."""
