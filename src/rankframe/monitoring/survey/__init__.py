"""Survey input: from a table of counts to validated records for each species."""
