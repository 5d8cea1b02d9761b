"""A manifest for people: the closing table, `report.html`, JUnit XML and Markdown."""
