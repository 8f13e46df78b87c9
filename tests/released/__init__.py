"""What the first release stored, and tests that today's code opens it. See make.py."""
