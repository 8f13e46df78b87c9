"""A Django app with tasks, a handler and a schedule."""
