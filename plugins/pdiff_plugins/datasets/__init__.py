"""Readers for the public benchmarks, each as it is downloaded."""
