"""headrace beside its peers, on real brokers. Run with `make bench`."""
