"""evoprune beside its peers, and its own speed. docs/benchmarks.md has the method."""
