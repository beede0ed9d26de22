"""Getting benchmarks, and checking footage and labels before they are used."""
