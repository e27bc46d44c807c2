"""report.html: from predictions to findings, and from the run folder's files to one page."""
