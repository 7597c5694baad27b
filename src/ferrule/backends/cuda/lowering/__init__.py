"""From a graph and the sizes of a batch to steps."""
