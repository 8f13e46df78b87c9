"""One Django project, whose tasks run on the library that its environment names."""
