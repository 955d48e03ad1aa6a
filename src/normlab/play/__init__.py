"""The lesson, live: a page with two runs, and the server and workers behind it."""
