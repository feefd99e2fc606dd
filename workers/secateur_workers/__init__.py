"""The Celery worker and the processes that run jobs."""
