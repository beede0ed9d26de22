"""Sweeps: a table of recipes, each trained over several seeds and judged in several ways."""
