"""From a graph's nodes to steps."""
