"""Conditions: what a denoiser is told of the history."""
