"""Code that tests, tools and benchmarks share."""
