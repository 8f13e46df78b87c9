"""The app's migrations, which make headrace's tables."""
