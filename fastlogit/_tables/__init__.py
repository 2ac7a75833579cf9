"""Encodes the records of a table as sparse rows. docs/tables.md specifies the encoding."""
