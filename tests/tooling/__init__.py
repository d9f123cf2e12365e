"""The build, the docs, the benchmarks and the suite itself."""
