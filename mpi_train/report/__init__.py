"""report.html: from predictions to error statistics, and from the run folder's files to one page."""
