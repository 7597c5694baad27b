"""Runs requests on a compiled model: cache pages, scheduling and sampling."""
