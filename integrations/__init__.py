"""Ways to use headrace with other frameworks and formats. Each needs its own extra."""
