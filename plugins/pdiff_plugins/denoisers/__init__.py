"""Denoisers: the networks that are diffused through."""
