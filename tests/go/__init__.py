"""headrace beside a real service on Go's Watermill. `make test-go` runs these tests."""
