"""Bulk jobs that can be killed and resumed: a file of requests, or a folder of recordings."""
