"""Ways for a build system to run the generator."""
