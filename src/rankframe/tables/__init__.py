"""File input and output: delimited text, workbooks, Parquet, SPSS, Stata and result directories."""
