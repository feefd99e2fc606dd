"""A job's report. `previews` needs torch; the page is rendered without it."""
