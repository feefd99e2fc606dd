"""The web pages: static files that call the REST API from the browser."""
