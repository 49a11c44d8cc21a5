"""report.html: one file with no scripts and no outside assets."""
