"""Bulk jobs and the server on a Ray cluster. Only the extra `ray` can import this."""
