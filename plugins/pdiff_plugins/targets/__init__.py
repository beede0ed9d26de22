"""Targets: what is diffused."""
