"""What lies on a disk: whole files, and SQLite with migrations."""
