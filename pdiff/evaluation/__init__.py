"""Judging scores, regions and events against labels."""
