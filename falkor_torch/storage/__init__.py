"""What lies on a disk: whole files, files by range, and SQLite with migrations."""
