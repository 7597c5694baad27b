"""The parts that models share, as plain functions over the graph."""
