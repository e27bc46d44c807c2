"""report.html: from predictions to error statistics, and from a run folder to one page."""
